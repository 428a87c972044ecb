"""The learner's layouts in `nvfp4 plan`: what each holds and costs, and what is said when none fits."""

import dataclasses
import random
import re

import numpy as np
import pytest
from plans import STRICT, deepseek_v3_config, make_job, qwen3, qwen3_235b_config, qwen3_config
from releases import learners_config
from tiny import QWEN35_35B_WIDTHS, tiny_config

from nvfp4_plugins.cli import main
from nvfp4_plugins.planning.costs import Costs
from nvfp4_plugins.planning.fitting import lay_out
from nvfp4_plugins.planning.layouts import Layout, fsdp_layouts, megatron_layouts, stage_layers
from nvfp4_plugins.planning.memory import kept_attention, learner_bytes, misfit, placements
from nvfp4_plugins.planning.shape import Shape
from nvfp4_plugins.planning.stages import stages


def laid_out(gpus="64xH100", spec=STRICT, **sizes):
    return dataclasses.replace(make_job(qwen3(), gpus, spec), layout=Layout("megatron", **sizes))


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, arguments):
        config.save_pretrained(tmp_path)
        code = main(["plan", str(tmp_path), "--off-policy=0", *arguments.split()])
        return code, " ".join(capsys.readouterr().out.split())

    return run


@pytest.mark.parametrize(
    ("config", "arguments", "parameters"),
    [
        (qwen3_235b_config, "--gpus=128xH100 --horizon=20480", "235,093,634,560"),
        (deepseek_v3_config, "--gpus=256xH200", "671,026,404,352"),
    ],
)
def test_the_largest_jobs_have_an_answer(plan, config, arguments, parameters):
    code, text = plan(config(), f"{arguments} --precision fp8 nvfp4")
    assert code == 0 and parameters in text and "model_engine=megatron" in text and "--plugin=nvfp4" in text
    assert "No run on several GPUs has been timed" in text and "times the speed of stock FP8" in text


@pytest.mark.extended
@pytest.mark.parametrize(
    ("config", "arguments", "words"),
    [
        (qwen3_235b_config, "--gpus=8xH100", "a learner on 8"),
        (qwen3_235b_config, "--gpus=64xH100 --sampler-gpus=56 --off-policy=1", "--sampler-gpus 0"),
        (deepseek_v3_config, "--gpus=96xH100 --nvfp4=alignment=experts", "4,096 H100s. Without strict alignment our"),
        (deepseek_v3_config, "--gpus=64xH200 --learner=fsdp2", "--learner megatron"),
    ],
)
def test_what_is_said_to_fit_instead_does(plan, config, arguments, words):
    code, text = plan(config(), arguments := f"{arguments} --precision=nvfp4")
    remedies = re.findall("`(--gpus .*?)`", text)
    assert code == 1 and words in text and remedies
    for remedy in remedies:
        assert plan(config(), f"{arguments} {remedy}")[0] == 0


@pytest.mark.parametrize(
    ("config", "gpus", "preset"),
    [(qwen3_config, "8xH100", "fast"), (deepseek_v3_config, "256xH200", "w4a16"), (qwen3_config, "8xB200", None)],
)
def test_a_quicker_preset_is_named_with_the_speed_of_its_own_plan(plan, config, gpus, preset):
    def speed(text):
        return int(re.search(r"> nvfp4 .*? (\d+,\d+) ", text)[1].replace(",", ""))

    text = plan(config(), arguments := f"--gpus={gpus} --precision=nvfp4")[1]
    assert ("`--nvfp4 preset=" in text) == bool(preset)
    if preset:
        other = plan(config(), f"{arguments} --nvfp4=preset={preset}")[1]
        assert f"`--nvfp4 preset={preset}` it would be {speed(other) / speed(text):.2f} times" in text
        assert "`--nvfp4 preset=" not in other


def test_headroom_stays_free():
    for headroom in (0, None, 0.3):
        job = lay_out(dataclasses.replace(make_job(qwen3(), "8xH100"), headroom=headroom))
        placement = next(each for each in placements(job) if not misfit(job, each))
        most = 1 - (0.05 if headroom is None else headroom)
        assert max(placement.learner_bytes, placement.sync_bytes) <= most * job.cluster.gpu.memory
        assert placement.sampler_share < most
        assert (job.layout == Layout(), job.layout.megatron) == (headroom == 0, headroom == 0.3)


@pytest.mark.parametrize("seed", range(10))
def test_every_layout_divides_the_gpus_the_layers_the_experts_and_the_heads(seed):
    draw = random.Random(seed)
    shape, gpus = qwen3(draw.choice([4, 48])), draw.choice([1, 6, 8, 24, 96, 256])
    layouts = list(megatron_layouts(shape, gpus, False))
    assert layouts
    for each in layouts:
        assert each.replicas(gpus) * each.tensor * each.context * each.pipeline == gpus
        assert gpus % (each.expert * each.pipeline) == 128 % each.expert == 32 % each.sequence_ranks == 0
        assert sum(counts := stage_layers(shape.layers, each.pipeline)) == shape.layers and min(counts) > 0
        assert each.tensor == 1 or each.expert > 1


def test_what_would_not_be_strict_is_not_planned():
    assert list(fsdp_layouts(Shape(tiny_config("qwen3_next", **QWEN35_35B_WIDTHS)), 8)) == [Layout()]
    assert [each.context for each in fsdp_layouts(qwen3(), 24)] == [1, 2, 4, 8]
    assert not list(megatron_layouts(Shape(learners_config("Moonlight")), 8, False))


def test_megatrons_ranks_hold_the_model_once():
    shape, (whole,) = qwen3(), stages(laid_out())
    assert whole.held == 64 * whole.owned == shape.parameters
    first, last = stages(laid_out(tensor=4, pipeline=2, expert=8))
    routers = 48 * 128 * 2048  # which every tensor rank holds
    assert 4 * (first.dense + last.dense) - 3 * routers + 8 * (first.experts + last.experts) == shape.parameters
    assert 32 * (first.owned + last.owned) == shape.parameters and (first.under_way, last.under_way) == (2, 1)
    on_gpu, on_cpu = (learner_bytes(laid_out(cpu_optimizer=x, spec=None), 4096) for x in (False, True))
    assert on_gpu - on_cpu == pytest.approx(12 * shape.parameters / 64)
    assert kept_attention(laid_out(expert=8), 4096) > 0 == kept_attention(laid_out(expert=8, pipeline=2), 4096)


def test_a_bubble_and_an_exchange_across_nodes_cost_time():
    def seconds(sequences, **sizes):
        return Costs(laid_out(**sizes)).update(np.full(sequences, 8192), 8192, offload=False) / sequences

    assert seconds(4096, expert=64) > 1.5 * seconds(4096, expert=8)
    assert seconds(8, expert=8, pipeline=8) > 5 * seconds(4096, expert=8, pipeline=8) > 5 * seconds(4096, expert=8)
