"""vLLM as trainers and `vllm serve` run it: an asynchronous client, with the engine in another process."""

import asyncio

import pytest
from helpers import GPU
from learning import gaps, learner, stream

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.errors import SyncError


@pytest.mark.extended
def test_requests_are_refused_after_a_broken_update_and_wait_through_a_paused_one(tmp_path, monkeypatch):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    from nvfp4_plugins.samplers.vllm.sync import receiver_of

    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    model = learner(tmp_path, ExecutionSpec())
    packed = [(name, tensor.cpu()) for name, tensor in stream(model)]
    arguments = AsyncEngineArgs(
        str(tmp_path), quantization=record.METHOD, load_format="dummy", skip_tokenizer_init=True, enforce_eager=not GPU,
        logprobs_mode="processed_logprobs", kv_cache_memory_bytes=64 << 20, gpu_memory_utilization=0.05,
        max_model_len=128, max_num_seqs=4, enable_prefix_caching=False,
    )  # fmt: skip

    async def gap(llm, name):
        settings = SamplingParams(max_tokens=4, logprobs=0, ignore_eos=True, detokenize=False)
        out = [output async for output in llm.generate({"prompt_token_ids": [5, 6]}, settings, name)]
        ids, steps = out[-1].outputs[0].token_ids, out[-1].outputs[0].logprobs
        return gaps(model, [([5, 6, *ids], [step[token].logprob for token, step in zip(ids, steps)])]).max()

    async def run():
        llm = AsyncLLM.from_engine_args(arguments)

        def send(tensors):
            return llm.collective_rpc(lambda worker: receiver_of(worker).receive(tensors))

        try:
            assert await gap(llm, "dummy") > 0
            await send(packed[:9])
            with pytest.raises(SyncError, match="the last weight update failed: the sync lacks"):
                await gap(llm, "refused")
            await llm.pause_generation(mode="keep")
            await send(packed[:9])
            waiting = asyncio.create_task(gap(llm, "waiting"))
            while not llm.output_processor.has_unfinished_requests():
                await asyncio.sleep(0)
            await send(packed[9:])
            await llm.resume_generation()
            assert await waiting == 0
        finally:
            llm.shutdown()

    asyncio.run(asyncio.wait_for(run(), 600))
