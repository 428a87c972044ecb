"""The cost model against what an H200 measured: docs/performance.md and docs/plan.md. No time is taken here."""

import runpy

import numpy as np
import pytest
from helpers import ROOT
from plans import STRICT, make_job, qwen3
from tiny import FAMILIES, tiny_config, tiny_model

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.planning.cards import GIB
from nvfp4_plugins.planning.costs import Costs
from nvfp4_plugins.planning.job import Host
from nvfp4_plugins.planning.memory import learner_bytes
from nvfp4_plugins.planning.shape import Shape

MINITE = ExecutionSpec.preset("minite", alignment="strict")
DEEPSEEK = {"hidden_size": 7168, "moe_intermediate_size": 2048, "num_experts": 32}


@pytest.mark.parametrize(
    ("sizes", "precision", "microseconds"),
    [
        ({}, "nvfp4", [28, 63, 110, 123, 128, 146, 287, 822, 2878]),
        ({}, "bf16", [31, 135, 266, 303, 310, 335, 399, 921, 2904]),
        (DEEPSEEK, "nvfp4", [109, 242, 264, 298, 385, 554, 1415, 5256, 19815]),
        (DEEPSEEK, "bf16", [183, 568, 653, 669, 700, 832, 1853, 6522, 23795]),
    ],
)
def test_the_expert_layer(sizes, precision, microseconds):
    shape, tokens = qwen3(1, **sizes), np.array([1, 8, 32, 64, 128, 256, 1024, 4096, 16384])
    active = shape.experts * (1 - (1 - 8 / shape.experts) ** tokens)
    assert 1e6 * Costs(make_job(shape)).expert_layer(tokens, active, precision) == pytest.approx(microseconds, rel=0.22)


@pytest.mark.parametrize(
    ("spec", "gib", "decode", "prefill"),
    [(STRICT, 23.79, [5039, 8427, 1899], [68958, 45732]), (MINITE, 18.14, [5515, 9123, 2014], [68630, 45559])],
)
def test_generation(spec, gib, decode, prefill):
    job, batch, context = make_job(qwen3(), spec=spec), np.array([64, 128, 32]), np.array([1024, 1024, 8192]) + 64
    assert job.weight_bytes / GIB == pytest.approx(gib, abs=0.01)
    assert batch / Costs(job).decode(batch, batch * context) == pytest.approx(decode, rel=0.05)
    assert [length / Costs(job).prefill(length) for length in (1024, 8192)] == pytest.approx(prefill, rel=0.05)


def test_stock_generation_is_not_made_slower_than_it_was():
    job, batch, context = make_job(qwen3(), spec=None), np.array([64, 128, 32]), np.array([1024, 1024, 8192]) + 64
    assert job.weight_bytes / GIB == pytest.approx(56.87, abs=0.01)
    ratios = batch / Costs(job).decode(batch, batch * context) / [3164, 5836, 1232]
    assert ratios.min() > 0.98 and ratios.max() < 1.3


@pytest.mark.parametrize(
    ("spec", "seconds"), [(STRICT, 0.279), (ExecutionSpec(alignment="experts"), 0.344), (None, 0.405)]
)
def test_the_learner(spec, seconds):
    job = make_job(qwen3(8), spec=spec)
    fused_adam = 16 * job.shape.parameters / job.cluster.card.bandwidth
    assert Costs(job).learner_pass(8 * 2048, 8 * 2048**2 / 2) + fused_adam == pytest.approx(seconds, rel=0.05)
    # What PyTorch allocated under verl, and the contexts.
    assert learner_bytes(job, 16384) / GIB == pytest.approx(104.5 + 3, rel=0.01)


@pytest.mark.parametrize(
    ("name", "seconds", "mib"),
    [("wide", 5.19, 1550), ("deep", 5.52, 1156), ("long-prompts", 3.78, 609), ("narrow", 6.88, 458)],
)
def test_the_verl_runs_that_nothing_was_fitted_to(monkeypatch, name, seconds, mib):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    runs = runpy.run_path(ROOT / "benchmarks" / "plan_runs.py")
    job = runs["HELD_OUT"][name].job("1xH200")
    assert runs["predict"](job, Host(poll=runs["POLL"]))["step"] == pytest.approx(seconds, rel=0.25)
    assert job.weight_bytes / 2**20 == pytest.approx(mib, rel=0.005)


def test_the_smooth_ratio_costs_two_unquantized_passes_for_each_update_but_the_first():
    def step(spec=STRICT, updates=4, **setting):
        job = make_job(qwen3(4), "2xH200", spec, updates=updates, **setting)
        return updates * Costs(job).update(np.full(64, 2048), 16384, offload=False)

    plain = {"spec": STRICT.unquantized(), "precision": "bf16", "updates": 1}
    scoring_pass = step(**plain, off_policy=1) - step(**plain)
    for limit in (0, 1):
        assert step(ratio="auto", off_policy=limit) - step(off_policy=limit) == pytest.approx(6 * scoring_pass)
    w4a16 = STRICT.replace(activation_scale="none")
    for unchanged in ({"updates": 1}, {"spec": w4a16}, {"spec": None}, {"off_policy": 1, "sampler_cards": 1}):
        assert step(ratio="auto", **unchanged) == step(**unchanged)


def test_each_choice_of_arithmetic_has_its_price():
    shape = qwen3(4, shared_expert_intermediate_size=4096, family="qwen2_moe")

    def costs(gpus="1xH200", spec=STRICT, **setting):
        job = make_job(shape, gpus, spec, **setting)
        return job.weight_bytes, Costs(job).prefill(1024), Costs(job).learner_pass(8192, 1e6)

    weights, prefill, learning = costs()
    assert costs(quantize_shared=True)[0] == weights - 4 * 3 * 2048 * 4096 * (2 - 9 / 16)
    assert weights < costs(precision="mxfp8")[0] < costs(spec=None)[0]
    assert weights < costs(spec=STRICT.replace(bf16_last_layers=0.5))[0]
    original = costs(spec=STRICT.replace(backward="original"))
    assert original[:2] == (weights, prefill) and original[2] < learning
    # Only W4A4 reaches the FP4 tensor cores, and only on a card that has them.
    w4a16 = STRICT.replace(activation_scale="none")
    assert costs(spec=w4a16)[1] == prefill and costs("1xB200")[1] < costs("1xB200", w4a16)[1] < prefill


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"granitemoe"}))
def test_the_shape_of_each_family(family):
    shape, model = Shape(tiny_config(family)), tiny_model(family)
    assert shape.parameters == model.num_parameters() and shape.top_k == 2 and shape.dense > 0
    assert bool(shape.shared) == (family not in ("qwen3_moe", "mixtral", "olmoe"))
    if family != "deepseek_v3":  # whose latent cache transformers expands, and the engines do not
        layers = model(model.dummy_inputs["input_ids"][:1, :1], use_cache=True).past_key_values.layers
        held = [layer for layer in layers if getattr(layer, "keys", None) is not None]
        assert shape.cache_bytes(1) == sum(layer.keys.nbytes + layer.values.nbytes for layer in held)
    else:
        assert shape.cache_bytes(1) == shape.cache_bytes(4) == 2 * 2 * (16 + 8)
