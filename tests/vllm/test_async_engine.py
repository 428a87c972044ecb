"""vLLM as trainers and `vllm serve` run it: an asynchronous client, with the engine in another process."""

import asyncio
import runpy

import numpy
import pytest
import torch
from helpers import GPU, ROOT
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


@pytest.mark.extended
def test_whole_responses_equal_streamed_ones_also_when_they_are_stopped_or_aborted(tmp_path, monkeypatch):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    from nvfp4_plugins.samplers.vllm.responses import WholeResponses, without_text

    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    task = runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")
    task["write_model"](tmp_path)
    arguments = AsyncEngineArgs(
        str(tmp_path), quantization=record.METHOD, enforce_eager=not GPU, logprobs_mode="processed_logprobs",
        kv_cache_memory_bytes=64 << 20, gpu_memory_utilization=0.05, max_model_len=128, max_num_seqs=4,
    )  # fmt: skip

    async def ask(llm, engine, settings, abort=False):
        """As verl's server asks. Returns the number of outputs, and the last."""
        await llm.collective_rpc(lambda worker: numpy.random.seed(torch.manual_seed(0).initial_seed()))
        count, request = 0, {"prompt": {"prompt_token_ids": [5, 6]}, "sampling_params": SamplingParams(**settings)}
        async for output in engine.generate(**request, request_id="one", priority=0):
            count, last = count + 1, output.outputs[0]
            if abort and count == 1:
                assert not output.finished
                (state,) = engine.output_processor.request_states.values()
                while state.detokenizer.num_output_tokens() < 5:
                    await asyncio.sleep(0)
                await engine.pause_generation(mode="abort")
                await engine.resume_generation()
        return count, last

    def numbers(output):
        return [(token, step[token].logprob) for token, step in zip(output.token_ids, output.logprobs, strict=True)]

    async def run():
        llm = AsyncLLM.from_engine_args(arguments)
        whole, settings = WholeResponses(llm), {"max_tokens": 100, "logprobs": 0, "ignore_eos": True}
        try:
            many, streamed = await ask(llm, llm, settings)
            few, lean = await ask(llm, whole, without_text(settings))
            assert numbers(lean) == numbers(streamed) and len(set(lean.token_ids)) > 5
            assert few <= 3 < many and streamed.text and not lean.text

            _, aborted = await ask(llm, whole, without_text(settings), abort=True)
            assert aborted.finish_reason == "abort" and 5 <= len(aborted.token_ids) < 100
            assert numbers(aborted) == numbers(streamed)[: len(aborted.token_ids)]

            stopping = {**settings, "stop": [streamed.text[4:6]]}
            _, expected = await ask(llm, llm, stopping)
            _, stopped = await ask(llm, whole, without_text(stopping))
            assert stopped.finish_reason == "stop" and numbers(stopped) == numbers(expected)
            assert (await ask(llm, whole, without_text({**settings, "detokenize": True})))[1].text == streamed.text
        finally:
            llm.shutdown()

    asyncio.run(asyncio.wait_for(run(), 600))
