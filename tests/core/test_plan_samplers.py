"""Data-parallel samplers in `nvfp4 plan`: what they hold, send and wait for, and when they are chosen."""

import re

import numpy as np
import pytest
from helpers import ROOT
from plans import FAST, STRICT, deepseek_v3_config, make_job, qwen3, qwen3_235b_config
from tiny import QWEN35_35B_WIDTHS, tiny_config

from nvfp4_plugins.planning.costs import Costs
from nvfp4_plugins.planning.memory import misfit, placements
from nvfp4_plugins.planning.samplers import Sampler, busiest
from nvfp4_plugins.planning.search import evaluate
from nvfp4_plugins.planning.shape import Shape
from nvfp4_plugins.planning.simulator import simulate
from nvfp4_plugins.planning.traffic import exchange_bytes

PACKED = STRICT.replace(bf16_last_layers=0)


@pytest.mark.parametrize(
    ("row", "spec"),
    [("Ours, W4A4", PACKED), ("Ours, BF16 activations", FAST), ("`allgather_reducescatter`, the default", None)],
)
def test_the_exchange_has_the_bytes_that_were_counted(row, spec):
    page, job = (ROOT / "docs" / "ranks.md").read_text(encoding="utf-8"), make_job(qwen3(), spec=spec)
    counted = [int(x.replace(",", "")) for x in re.search(rf"\| {row} \|.*?\|(.*)\|", page)[1].split("|")]
    assert [exchange_bytes(job, ranks, in_graph=False) for ranks in (2, 4, 8, 16)] == pytest.approx(counted, rel=0.015)
    assert spec != PACKED or f"moves {exchange_bytes(job, 8, in_graph=True) / 7:,.0f} bytes per token" in page


@pytest.mark.parametrize("ranks", [1, 2, 8, 64])
def test_the_busiest_rank_is_that_of_random_loads(ranks):
    loads = np.random.default_rng(0).binomial(200, 0.25, (4000, ranks))
    assert busiest(50, 37.5, ranks, 200) == pytest.approx(loads.max(1).mean(), rel=0.015)


def test_groups_share_the_experts_and_each_has_the_rest_and_a_cache():
    job = make_job(shape := qwen3(), "8xH100", PACKED)
    found = {each.sampler: each for each in placements(job)}
    experts = 48 * 128 * shape.expert * 9 / 16
    assert found[1, 1].weight_bytes - found[1, 8].weight_bytes == pytest.approx(experts * 7 / 8)
    assert found[4, 1].weight_bytes - found[4, 2].weight_bytes == pytest.approx(experts / 8)
    # Eight tensor-parallel ranks hold each of the 4 KV heads twice.
    assert 2 * found[4, 2].cache_tokens == pytest.approx(2 * found[8, 1].cache_tokens, rel=0.03)


def test_only_what_the_plugin_and_verl_accept_is_offered():
    def sizes(gpus, spec=STRICT, shape=None, **setting):
        job = make_job(shape or qwen3(), gpus, spec, **setting)
        return {each.sampler.gpus for each in placements(job) if each.sampler.data > 1}

    assert sizes("128xH100") == sizes("128xH100", None) == {2, 4, 8, 16, 32, 64}
    assert sizes("128xH100", STRICT.replace(alignment="experts")) == sizes("1xH100") == set()
    assert sizes("6xH100") == sizes("8xH100", shape=qwen3(4, num_experts=10)) == {2}
    assert sizes("56xH100", off_policy=1, sampler_gpus=32) == {2, 4, 8}


def test_a_step_outside_a_graph_and_a_late_prompt_cost_our_groups_time():
    ours, stock = (Costs(make_job(qwen3(), "8xH100", spec)) for spec in (STRICT, None))
    groups = Sampler(1, 8)
    assert ours.interruption(512, Sampler(8)) == 0 < ours.interruption(128, groups) < stock.interruption(512, groups)
    assert ours.interruption(512, groups) > ours.decode(512, 512 * 1024, groups) > ours.decode(8, 8 * 1024, groups)
    hybrid = Costs(make_job(Shape(tiny_config("qwen3_next", **QWEN35_35B_WIDTHS)), "8xH100"))
    assert hybrid.decode(8, 8192, groups) > 1e-3 * hybrid._shape.layers + hybrid.decode(1, 1024) / 8


def test_only_a_colocated_rank_of_ours_gets_a_smaller_sync():
    def saved(spec=STRICT, **setting):
        costs = Costs(make_job(qwen3(), "16xH100", spec, **setting))
        return costs.sync() - costs.sync(Sampler(1, 8))

    assert saved() > 0 == saved(None) == saved(off_policy=1, sampler_gpus=8)


@pytest.mark.parametrize(
    ("config", "gpus", "horizon", "parallel"),
    [(qwen3_235b_config, "128xH100", 20480, True), (lambda: qwen3().config, "8xH200", 8192, False)],
)
def test_data_parallel_attention_is_chosen_only_for_a_clear_gain(config, gpus, horizon, parallel):
    row = evaluate(make_job(Shape(config()), gpus, work={"horizon": horizon, "median": horizon // 4}), [])
    plain = (each for each in placements(row.job) if each.sampler.data == 1 and not misfit(row.job, each))
    gain = row.speed / max(simulate(row.job, each).tokens_per_second for each in plain)
    assert (row.placement.sampler.data > 1) == (gain > 1.05) == parallel


@pytest.mark.extended
def test_the_table_of_the_largest_jobs_in_the_docs():
    lines, w4a16 = [], STRICT.replace(activation_scale="none")
    for name, config, gpus, horizon, (preset, spec) in (
        ("Qwen3-235B-A22B", qwen3_235b_config, "128xH100", 20480, ("`fast`", FAST)),
        ("DeepSeek-V3", deepseek_v3_config, "256xH200", 8192, ("`w4a16`", w4a16)),
    ):
        shape, work = Shape(config()), {"horizon": horizon, "median": horizon // 4}
        kinds = ("`default`", STRICT, "nvfp4"), (preset, spec, "nvfp4"), ("Stock FP8", None, "fp8")
        for label, spec, precision in (*kinds, ("Stock BF16", None, "bf16")):
            row = evaluate(make_job(shape, gpus, spec, work, precision=precision, ratio="auto"), [])
            layouts = f"{str(row.job.layout).removeprefix('megatron ')} | {row.placement.sampler.describe(row.job)}"
            lines.append(f"| {name}, {gpus}, {horizon:,} | {label} | {layouts} | {round(row.speed, -2):,.0f} |")
    table = "\n".join(lines)
    assert table in (ROOT / "docs" / "plan.md").read_text(encoding="utf-8"), f"docs/plan.md should have:\n{table}"
