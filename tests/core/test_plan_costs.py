"""The cost model against what an H200 measured: docs/performance.md and docs/plan.md. No time is taken here."""

import runpy

import numpy as np
import pytest
from helpers import ROOT
from plans import STRICT, make_job, qwen3
from tiny import FAMILIES, tiny_config, tiny_model

from nvfp4_plugins.planning.cards import GIB
from nvfp4_plugins.planning.costs import Costs
from nvfp4_plugins.planning.job import Host
from nvfp4_plugins.planning.memory import learner_bytes
from nvfp4_plugins.planning.shape import Shape


@pytest.mark.parametrize(
    ("precision", "microseconds"),
    [("nvfp4", [27, 65, 108, 119, 125, 142, 279, 762, 2718]), ("bf16", [32, 133, 267, 302, 310, 336, 400, 864, 2870])],
)
def test_the_expert_layer(precision, microseconds):
    shape, tokens = qwen3(1), np.array([1, 8, 32, 64, 128, 256, 1024, 4096, 16384])
    active = shape.experts * (1 - (1 - 8 / shape.experts) ** tokens)
    assert 1e6 * Costs(make_job(shape)).expert_layer(tokens, active, precision) == pytest.approx(microseconds, rel=0.22)


@pytest.mark.parametrize(
    ("spec", "gib", "decode_ms", "prefill_ms"),
    [
        (STRICT, 23.79, [3.25, 5.65, 10.67, 12.70, 15.63, 14.44, 12.08], [901, 5459, 11306]),
        (None, 56.87, [4.11, 9.08, 18.93, 21.15, 23.81, 21.11, 14.64], [918, 4921, 9080]),
    ],
)
def test_generation(monkeypatch, spec, gib, decode_ms, prefill_ms):
    monkeypatch.setattr("nvfp4_plugins.planning.costs._SKEW", 1)  # the benchmark routes uniformly
    job = make_job(qwen3(), spec=spec)
    batch, context = np.array([1, 8, 64, 128, 256, 32, 8]), np.array([1024] * 4 + [512, 8192, 32768]) + 32
    assert job.weight_bytes / GIB == pytest.approx(gib, abs=0.01)
    assert 1e3 * Costs(job).decode(batch, batch * context) == pytest.approx(decode_ms, rel=0.11)
    prefills = [1e3 * count * Costs(job).prefill(length) for count, length in ((64, 1024), (32, 8192), (8, 32768))]
    assert prefills == pytest.approx(prefill_ms, rel=0.05)


@pytest.mark.parametrize(("spec", "seconds"), [(STRICT, 0.280), (None, 0.423)])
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
