"""Real vLLM with data-parallel attention and expert parallelism, over gloo. The learner has the bits of one rank."""

from functools import partial

import pytest
import torch
import workers
from helpers import GPU
from learning import learner, optimizer_step, stream
from vllm_groups import arguments, gap, serve

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.errors import SettingError, SyncError
from nvfp4_plugins.samplers.vllm.patch_points import has_v1_runner

SPEC = ExecutionSpec(alignment="strict", bf16_last_layers=0.5)
pytestmark = pytest.mark.skipif(GPU, reason="tests/nccl has the case for one GPU")
needs_v1 = pytest.mark.skipif(not has_v1_runner(), reason="this release is refused")


@pytest.mark.extended
@needs_v1
def test_two_ranks_with_uneven_batches_updates_and_padding(tmp_path):
    model = learner(tmp_path, SPEC)

    async def check(llm):
        async def assert_aligned():
            for lengths in (([1, 7, 150], [70]), ([5], []), ([], [3, 100])):
                assert (await gap(llm, model, *lengths)).max() == 0

        async def assert_refused(reason):
            for lengths in (([5], []), ([], [5])):
                with pytest.raises(SyncError, match=f"the last weight update failed: {reason}"):
                    await gap(llm, model, *lengths)

        def on_rank(rank, function, *given):
            return llm.collective_rpc(workers.on_rank, args=(rank, function, *given))

        await assert_aligned()
        assert await llm.collective_rpc(lambda w: list(workers.expert_stores(w.get_model())[0].held)) == [[0, 1, 2]]
        # The control: the first rank's tokens do pass through the second rank's experts.
        await on_rank(1, workers.negate_experts)
        assert (await gap(llm, model, [20], [])).mean() > 0.01

        optimizer_step(model, lr=0.02)
        torch.save(list(stream(model, max_bytes=5000)), path := str(tmp_path / "stream.pt"))
        await on_rank(0, workers.take, path)
        await assert_refused(r"the ranks hold the weight versions \[1, None\]")
        await on_rank(1, workers.take, path, -1)
        await assert_refused("the sync lacks")
        await llm.pause_generation(mode="keep")
        await llm.collective_rpc(workers.take, args=(path,))
        await llm.resume_generation()
        await assert_aligned()

        await llm.pause_generation(mode="keep")
        await llm.collective_rpc(partial(workers.pad_as_for_graphs, sizes=(1, 4, 8)))
        await llm.resume_generation()
        await assert_aligned()
        assert (await gap(llm, model, [2, 3], [200])).max() == 0
        steps = set(map(tuple, (await llm.collective_rpc(lambda worker: list(worker.steps)))[0]))
        assert {capacity for capacity, _, _ in steps} == {None, 1, 4, 8}
        # A batch that was padded for a graph has run outside one, without its padding.
        assert any(capacity is None and tokens < padded for capacity, tokens, padded in steps)

    serve(tmp_path, check)


@pytest.mark.skipif(has_v1_runner(), reason="this release is supported")
def test_a_release_without_the_v1_runner_is_refused(tmp_path):
    learner(tmp_path, SPEC)
    with pytest.raises((SettingError, ValueError), match="needs vLLM's V1 model runner"):
        arguments(tmp_path).create_engine_config()


@needs_v1
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"worker_cls": "mine.Worker"}, "needs strict alignment.*worker_cls"),
        ({"all2all_backend": "deepep_low_latency"}, "all2all_backend=deepep_low_latency is not supported"),
        ({"enforce_eager": False, "max_cudagraph_capture_size": 16}, "capture at most 8"),
    ],
)
def test_what_data_parallel_ranks_cannot_do_is_refused(tmp_path, changes, message):
    learner(tmp_path, ExecutionSpec())
    auto = {record.KEY: record.make_record(ExecutionSpec())}
    with pytest.raises((SettingError, ValueError), match=message):
        arguments(tmp_path, hf_overrides=auto, **changes).create_engine_config()


@needs_v1
@pytest.mark.parametrize(
    ("family", "sizes"), [("qwen3_moe", [1, 2, 4, 8]), pytest.param("qwen3_5_moe", None, marks=pytest.mark.extended)]
)
def test_graphs_end_at_the_largest_decode_batch_and_are_off_with_delta_nets(tmp_path, family, sizes):
    from vllm.config import CompilationConfig, CUDAGraphMode

    from nvfp4_plugins.samplers.vllm import data_parallel, graphs

    learner(tmp_path, SPEC, family)
    config = arguments(tmp_path).create_engine_config()
    # The CPU platform has removed the graphs from the finished config.
    config.model_config.enforce_eager, config.compilation_config = False, CompilationConfig()
    notice = data_parallel.configure(config, SPEC, "")
    graphs.configure(config)
    assert config.compilation_config.cudagraph_capture_sizes == sizes
    assert (config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE) == bool(notice) == (sizes is None)
    assert [data_parallel.capacity(config, n) for n in ([4, 4], [4, 8], [5, 5])] == [sizes and 4, None, None]
