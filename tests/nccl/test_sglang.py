import pytest
from helpers import GPU
from learning import gaps, learner, optimizer_step, prompts, stream
from one_gpu import ranks_that_replayed
from sglang_engines import engine, other_models, sample, update
from sglang_groups import TWO_GROUPS, gap

from nvfp4_plugins import ExecutionSpec

# On the CPU, SGLang pads the widths that leave a rank no multiple of 32.
SIZES = {"vocab_size": 332, "moe_intermediate_size": 64, "intermediate_size": 64}
TWO_RANKS = {"tp_size": 2, "disable_custom_all_reduce": True, "enable_memory_saver": False}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The learner. SGLang then puts all ranks on the first GPU."""
    monkeypatch.setenv("SGLANG_DISABLED_MODEL_ARCHS", other_models("qwen3_moe"))
    # The first compares the ranks' free memory, which other tests change. The second would ask about a second GPU.
    monkeypatch.setenv("SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK", "0")
    monkeypatch.setenv("SGLANG_NUMA_BIND_V2", "0")
    from one_gpu_sglang import run_scheduler
    from sglang.srt.entrypoints.engine import Engine

    monkeypatch.setattr(Engine, "run_scheduler_process_func", staticmethod(run_scheduler))
    return learner(tmp_path, ExecutionSpec(alignment="strict", bf16_last_layers=0.5), **SIZES)


def test_tp_2_under_cuda_graphs_has_the_bits_of_one_rank(tmp_path, model):
    with engine(tmp_path, **TWO_RANKS) as started:
        assert gaps(model, sample(started, prompts(), 20, 0.7), 0.7).max() == 0
        assert ranks_that_replayed(tmp_path) == ([0, 1] if GPU else [])
        optimizer_step(model)
        assert gaps(model, sample(started, prompts())).mean() > 0.01
        assert update(started, stream(model)) is None
        assert gaps(model, sample(started, prompts())).max() == 0


def test_dp_2_with_ep_2_has_the_bits_of_one_rank(tmp_path, model):
    with engine(tmp_path, **TWO_RANKS, **TWO_GROUPS, ep_size=2) as started:
        for lengths in (([1, 7, 151], [70]), ([5], []), ([], [3, 100])):
            assert gap(started, model, *lengths).max() == 0
        optimizer_step(model, lr=0.02)
        assert gap(started, model, [20], []).mean() > 0.01
        assert update(started, stream(model)) is None
        assert gap(started, model, [20], [9]).max() == 0
