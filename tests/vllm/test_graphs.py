"""The strict engine's CUDA graphs, as vLLM's own dispatcher chooses them."""

import pytest
from engines import engine, worker_of
from learning import learner
from tiny import tiny_config

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.samplers.vllm.patch_points import has_v1_runner

pytestmark = pytest.mark.skipif(not has_v1_runner(), reason="this release has graphs for decoding only")


def test_decoding_and_mixed_batches_get_graphs_of_their_own(tmp_path):
    from vllm import EngineArgs
    from vllm.config import CUDAGraphMode
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

    from nvfp4_plugins.samplers.vllm import graphs

    tiny_config(architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16").save_pretrained(tmp_path)
    limits = {"max_num_seqs": 20, "max_num_batched_tokens": 4096}
    config = EngineArgs(
        str(tmp_path), quantization=record.METHOD, skip_tokenizer_init=True, **limits
    ).create_engine_config()
    # The CPU platform has switched graphs off by now.
    compilation, sizes = config.compilation_config, graphs.capture_sizes(*limits.values())
    compilation.cudagraph_capture_sizes, compilation.max_cudagraph_capture_size = sizes, sizes[-1]
    graphs.add_mixed_batches(dispatcher := CudagraphDispatcher(config))
    dispatcher.initialize_cudagraph_keys(CUDAGraphMode.FULL_DECODE_ONLY, 1)

    def chosen(tokens, decoding):
        mode, batch = dispatcher.dispatch(tokens, uniform_decode=decoding)
        return (batch.num_tokens, batch.uniform) if mode == CUDAGraphMode.FULL else None

    assert [chosen(tokens, True) for tokens in (1, 9, 20)] == [(1, True), (16, True), (20, True)]
    assert [chosen(tokens, False) for tokens in (2, 21, 1025, 2049)] == [(2, False), (128, False), (1152, False), None]


def test_the_batch_that_a_graph_is_captured_with_stays_inside_the_block_table(tmp_path):
    learner(tmp_path, ExecutionSpec())
    with engine(tmp_path, max_model_len=64) as llm:
        runner = worker_of(llm).model_runner
        runner._dummy_run(96, force_attention=True)
        assert runner.seq_lens.max() == 64
