"""Real vLLM in this process, on the GPU or on the CPU."""

import contextlib
import gc
import os
from unittest import mock

import numpy
import torch
from helpers import GPU
from learning import gaps, optimizer_step, stream

from nvfp4_plugins import record
from nvfp4_plugins.standins.environment import VLLM_ON_CPU

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **({} if GPU else VLLM_ON_CPU)}

# torch.compile would double the time of every test that runs one of vLLM's own models.
UNCOMPILED = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}


@contextlib.contextmanager
def engine(folder, spec=None, **arguments):
    from vllm import LLM

    settings = {
        "quantization": record.METHOD,
        "skip_tokenizer_init": True,
        "logprobs_mode": "processed_logprobs",
        "kv_cache_memory_bytes": 64 << 20,
        "gpu_memory_utilization": 0.05,
        "max_model_len": 512,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 96,
        "enable_prefix_caching": True,
        "enforce_eager": not GPU,
        **({"hf_overrides": {record.KEY: record.make_record(spec)}} if spec else {}),
        **(UNCOMPILED if GPU and spec and spec.alignment == "experts" else {}),
    }
    llm = LLM(str(folder), **settings | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()


@contextlib.contextmanager
def scheduling_ahead():
    """Lets a CPU run the GPU runner's code for asynchronous scheduling, with streams and events that do nothing."""
    if GPU:
        yield
        return
    from vllm.v1.worker import cpu_model_runner
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    from nvfp4_plugins.standins.vllm_platform import Platform

    check = Platform.check_and_update_config

    def keep_it_on(config):
        check(config)
        config.scheduler_config.async_scheduling = True

    copies = "_copy_valid_sampled_token_count", "_get_valid_sampled_token_count", "_copy_draft_token_ids_to_cpu"
    with (
        mock.patch.object(Platform, "check_and_update_config", staticmethod(keep_it_on)),
        mock.patch.object(cpu_model_runner, "_torch_cuda_wrapper", contextlib.nullcontext),
        mock.patch.multiple(cpu_model_runner.CPUModelRunner, **{name: vars(GPUModelRunner)[name] for name in copies}),
        mock.patch.multiple(torch.cuda, **dict.fromkeys(("Stream", "Event", "stream", "current_stream"), mock.DEFAULT)),
        mock.patch.object(torch, "Event"),
    ):
        yield


def worker_of(llm):
    return llm.collective_rpc(lambda worker: worker)[0]


def cache_tokens(llm):
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    return scheduler.kv_cache_config.num_blocks * scheduler.block_size


def counting_preemptions(llm):
    """A context whose value has the number in `call_count`."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    return mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request)


def sample(llm, prompts, tokens=8, temperature=1.0, cached=None):
    """For each prompt: the whole sequence, and the log-probabilities of its sampled part.

    The list `cached` collects each prompt's hits in the prefix cache.
    """
    from vllm import SamplingParams

    lengths = tokens if isinstance(tokens, list) else [tokens] * len(prompts)
    common = {"temperature": temperature, "logprobs": 0, "ignore_eos": True, "detokenize": False}
    settings = [SamplingParams(max_tokens=length, **common) for length in lengths]
    # The V1 runner's seeds per request do not work on the CPU, and V2 draws them from numpy.
    torch.manual_seed(1)
    numpy.random.seed(1)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
    if cached is not None:
        cached += [output.num_cached_tokens for output in outputs]
    return [
        ([*prompt, *out.token_ids], [step[token].logprob for token, step in zip(out.token_ids, out.logprobs)])
        for prompt, out in zip(prompts, (output.outputs[0] for output in outputs))
    ]


def sync(llm, model, version=1):
    from nvfp4_plugins.samplers.vllm.sync import receiver_of

    receiver = receiver_of(worker_of(llm))
    receiver.receive(stream(model, version))
    receiver.finish()
    llm.reset_prefix_cache()


def assert_a_sync_closes_the_gap(llm, model, samples, prompts):
    """An update opens a gap on `samples`, which were drawn at temperature 0.7. On a GPU the engine then sleeps."""
    assert optimizer_step(model, lr=0.02) > 0
    assert gaps(model, samples, 0.7).mean() > 0.01
    if GPU:
        llm.sleep(level=2)
        llm.wake_up()
    sync(llm, model)
    assert gaps(model, sample(llm, prompts)).max() == 0
