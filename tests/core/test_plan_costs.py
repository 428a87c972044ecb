"""The cost model against what an H200 measured: docs/performance.md and docs/plan.md. No time is taken here."""

import functools
import re
import runpy

import numpy as np
import pytest
from helpers import ROOT
from plans import FAST, STRICT, fixed_lengths, make_job, qwen3
from tiny import FAMILIES, LATENT_FAMILIES, QWEN35_35B_WIDTHS, tiny_config, tiny_model

from nvfp4_plugins.decoder.blocks import DeltaNet
from nvfp4_plugins.decoder.families import describe
from nvfp4_plugins.planning.costs import _ATTENTION_BACKWARD, _SLOWER_CACHE, Costs
from nvfp4_plugins.planning.gpus import GIB, GPUS
from nvfp4_plugins.planning.job import CpuTimes
from nvfp4_plugins.planning.memory import cache_tokens, kept_attention, learner_bytes, placements
from nvfp4_plugins.planning.shape import Shape
from nvfp4_plugins.planning.simulator import simulate


def measured(section, column, *rows):
    """A column of a table in docs/performance.md: all its rows, or those that start with these texts."""
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    text = page.split(f"\n## {section}\n")[1].split("\n## ")[0]
    header, _, *table = ([x.strip(" *") for x in line.split("|")[1:]] for line in re.findall(r"^\|.*", text, re.M))
    table = [next(cells for cells in table if cells[0].startswith(row)) for row in rows] or table
    return [float(re.search(r"[\d.]+", cells[header.index(column)].replace(",", ""))[0]) for cells in table]


@pytest.mark.parametrize(("precision", "column"), [("nvfp4", "Ours"), ("bf16", "vLLM BF16")])
def test_the_expert_layer(precision, column):
    shape, section = qwen3(1), "The sampler's expert layer"
    tokens = np.array(measured(section, "Tokens"))
    seconds = Costs(make_job(shape)).expert_layer(tokens, 128 * (1 - (1 - 8 / 128) ** tokens), precision)
    assert 1e6 * seconds == pytest.approx(measured(section, column), rel=0.22)


@pytest.mark.parametrize(
    ("column", "spec", "precision"),
    [("`default`", STRICT, "nvfp4"), ("`fast`", FAST, "nvfp4"), ("BF16", None, "bf16"), ("FP8", None, "fp8")],
)
def test_generation(monkeypatch, column, spec, precision):
    monkeypatch.setattr("nvfp4_plugins.planning.costs._SKEW", 1)  # the benchmark routes uniformly
    job = make_job(qwen3(), spec=spec, precision=precision)
    costs, figures = Costs(job), functools.partial(measured, "Generation", column)
    assert [job.weight_bytes / GIB] == pytest.approx(figures("Weights"), abs=0.05)

    batch, context = np.array([1, 8, 64, 128, 256, 32, 8]), np.array([1024] * 4 + [512, 8192, 32768])
    decode_ms = figures("A decode step", *(f"{n} x {length:,}" for n, length in zip(batch[1:], context[1:])))
    assert 1e3 * costs.decode(batch, batch * (context + 32)) == pytest.approx(decode_ms, rel=0.08)
    if spec != FAST:
        prefills = [1e3 * count * costs.prefill(length) for count, length in ((32, 1024), (4, 8192), (1, 32768))]
        assert prefills == pytest.approx(figures("32 x 1,024", "4 x 8,192", "1 x 32,768"), rel=0.05 if spec else 0.09)

    lengths = runpy.run_path(ROOT / "benchmarks" / "rollout.py")["Rollout"](256, 2500, 8192).lengths()
    steps = np.arange(max(lengths))
    running = (np.array(lengths)[:, None] > steps).sum(0)
    assert [costs.decode(running, running * (256 + steps)).sum()] == pytest.approx(figures("A whole rollout"), rel=0.06)


def test_the_table_of_whole_steps_in_the_docs():
    """The seconds of a step, its rollout, its learning and its sync, from `benchmarks/verl_step.py`."""
    runs = [
        ("`default`", STRICT, "nvfp4", [11.67, 6.846, 4.27, 0.43]),
        ("`fast`", FAST, "nvfp4", [10.38, 6.447, 3.33, 0.49]),
        ("Stock FP8", None, "fp8", [18.79, 10.105, 6.07, 2.36]),
        ("Stock BF16", None, "bf16", [20.03, 12.86, 6.10, 1.05]),
    ]
    work, lines = {**fixed_lengths(8, 4, 2048), "samples": 4}, []
    for name, spec, precision, seconds in runs:
        assert measured("A whole verl step", name, "The step", "Rollout") == pytest.approx(seconds[:2], abs=0.051)
        job = make_job(qwen3(18), spec=spec, work=work, cpu=CpuTimes(poll=0.1), precision=precision, ratio="auto")
        ours = simulate(job, placements(job)[0]._replace(pass_tokens=16896, offload=False, cache_tokens=32 * 2240))
        modelled = ours.step, ours.step - ours.learning - ours.syncing, ours.learning, ours.syncing
        assert ours.step == pytest.approx(seconds[0], rel=0.15)
        cells = (f"{real:.2f} / {model:.2f}" for real, model in zip(seconds, modelled))
        lines.append(f"| {name} | {' | '.join(cells)} | {ours.step / seconds[0] - 1:+.0%} |")
    table = "\n".join(lines)
    assert table in (ROOT / "docs" / "plan.md").read_text(encoding="utf-8"), f"docs/plan.md should have:\n{table}"


@pytest.mark.parametrize(("spec", "column"), [(STRICT, "Ours"), (None, "Stock")])
def test_the_learner(spec, column):
    job = make_job(qwen3(8), spec=spec)
    fused_adam = 16 * job.shape.parameters / job.cluster.gpu.bandwidth
    passes = (
        Costs(job).learner_pass(n * length, n * length**2 / 2) for n, length in ((8, 2048), (2, 8192), (1, 32768))
    )
    assert [1e3 * (each + fused_adam) for each in passes] == pytest.approx(measured("Learner", column), rel=0.05)
    # What PyTorch allocated under verl, and the contexts.
    assert learner_bytes(job, 16384) / GIB == pytest.approx(104.5 + 3, rel=0.01)


@pytest.mark.parametrize(
    ("name", "seconds", "mib"),
    [("wide", 5.14, 1550), ("deep", 5.50, 1156), ("long-prompts", 3.41, 609), ("narrow", 5.96, 458)],
)
def test_the_verl_runs_that_nothing_was_fitted_to(monkeypatch, name, seconds, mib):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    runs = runpy.run_path(ROOT / "benchmarks" / "plan_runs.py")
    job = runs["HELD_OUT"][name].job("1xH200")
    assert runs["predict"](job, CpuTimes(poll=runs["POLL"]))["step"] == pytest.approx(seconds, rel=0.25)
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
    separate = {"off_policy": 1, "sampler_gpus": 1}
    for unchanged in ({"updates": 1}, {"spec": w4a16}, {"spec": FAST}, {"spec": None}, separate):
        assert step(ratio="auto", **unchanged) == step(**unchanged)


def test_the_8_bit_cache_is_read_in_proportion_to_its_bytes():
    def reading(spec):
        costs = Costs(make_job(qwen3(), spec=spec))
        return costs.decode(32, 32 * 16384) - costs.decode(32, 32 * 8192)

    assert qwen3().cache_bytes(1, "int8") == 4 * qwen3().cache_bytes(8, "int8") == 48 * 4 * 2 * (128 + 2)
    slower = _SLOWER_CACHE["int8"] / _SLOWER_CACHE["bf16"]
    assert reading(FAST) / reading(STRICT) == pytest.approx(slower * (128 + 2) / 256)


@pytest.mark.parametrize(("gpus", "least", "most"), [("32xH200", 1, 1), ("5xH200", 0.01, 0.99), ("4xH100", 0, 0)])
def test_a_strict_learner_keeps_attentions_output_where_memory_allows(gpus, least, most):
    strict, experts = (make_job(qwen3(), gpus, STRICT.replace(alignment=x)) for x in ("strict", "experts"))
    kept, outputs = kept_attention(strict, 16384), 16384 * 48 * 32 * 128 * 2
    added = learner_bytes(strict, 16384) - learner_bytes(experts, 16384)
    # On few GPUs the optimizer step sets the peak, which hides some of the kept outputs.
    assert least <= kept <= most and (added == outputs if kept == 1 else 0 <= added <= kept * outputs)
    assert (learner_bytes(strict, 16384) < strict.cluster.gpu.memory) == (gpus != "4xH100")

    def forward_passes(job):
        more = [Costs(job).learner_pass(16384, 1e8, x) - Costs(job).learner_pass(16384, 0, x) for x in (True, False)]
        return more[0] / more[1] - _ATTENTION_BACKWARD

    assert [forward_passes(strict), forward_passes(experts)] == pytest.approx([2 - kept, 2])


def test_the_table_of_cache_sizes_in_the_docs():
    shape, int8 = qwen3(), STRICT.replace(kv_cache="int8")
    stock, *ours = (placements(make_job(shape, "8xH100", spec))[0] for spec in (None, STRICT, int8, FAST))
    memory, bf16_cache = stock.sampler_share * GPUS["H100"].memory, shape.cache_bytes(1)
    assert {each.sampler_share for each in (stock, *ours)} == {0.85} and stock.sampler.gpus == 1
    fp8 = shape.parameters + shape.embeddings  # the embeddings and the LM head stay in BF16
    rows = [
        (stock.weight_bytes, bf16_cache, stock.cache_tokens),
        *((fp8, size, cache_tokens(memory, fp8, size)) for size in (bf16_cache, bf16_cache // 2)),
        *(
            (each.weight_bytes, shape.cache_bytes(1, spec.kv_cache), each.cache_tokens)
            for each, spec in zip(ours, (STRICT, int8, FAST))
        ),
    ]
    names = "Stock BF16", "Stock FP8", "Stock FP8 with an FP8 cache", "`default`", "`default` with `kv_cache=int8`"
    table = "\n".join(
        f"| {name} | {weights / GIB:.1f} | {size / 1024:g} | {round(tokens, -3):,} | {tokens // 8704} |"
        for name, (weights, size, tokens) in zip((*names, "`fast`"), rows, strict=True)
    )
    assert table in (ROOT / "docs" / "plan.md").read_text(encoding="utf-8"), f"docs/plan.md should have:\n{table}"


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
    # Only W4A4 reaches the FP4 tensor cores, and only on a GPU that has them.
    w4a16 = STRICT.replace(activation_scale="none")
    assert costs(spec=w4a16)[1] == prefill and costs("1xB200")[1] < costs("1xB200", w4a16)[1] < prefill


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"granitemoe"}))
def test_the_shape_of_each_family(family):
    shape, model = Shape(tiny_config(family)), tiny_model(family)
    assert shape.parameters == model.num_parameters() and shape.top_k == 2 and shape.dense > 0
    assert bool(shape.shared) == any(getattr(x.mlp, "shared", None) for x in describe(shape.config).body.layers)
    if family not in LATENT_FAMILIES:  # whose latent cache transformers may expand, and the engines do not
        layers = model(model.dummy_inputs["input_ids"][:1, :1], use_cache=True).past_key_values.layers
        held = [layer for layer in layers if getattr(layer, "keys", None) is not None]
        held = [layer for layer in held if not layer.is_sliding]
        assert shape.cache_bytes(1) == sum(layer.keys.nbytes + layer.values.nbytes for layer in held)
    else:
        assert shape.cache_bytes(1) == shape.cache_bytes(4) == 2 * 2 * (32 + 8)


def test_windows_and_delta_nets_take_room_for_each_sequence():
    hybrid = Shape(config := tiny_config("qwen3_next", **QWEN35_35B_WIDTHS))
    (block,) = describe(config).body.mixers(DeltaNet)
    assert hybrid.sequence_bytes(2, strict=True) == 2 * block.page_size(2)
    assert hybrid.sequence_bytes(1, strict=False) == 4 * 32 * 128 * 128 + 2 * 3 * 8192
    windowed = Shape(tiny_config("gpt_oss", sliding_window=128))
    assert windowed.sequence_bytes(1, strict=True) == 192 * windowed.cache_bytes(1)
    assert Shape(tiny_config()).sequence_bytes(1, strict=True) == 0
