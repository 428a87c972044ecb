"""Real vLLM with two data-parallel ranks, each of which has requests of its own."""

import asyncio
import contextlib
import itertools
import os
import subprocess
import sys
from unittest import mock

import psutil
from helpers import ROOT
from learning import gaps, random_prompts
from one_gpu import free_port, own_machine

from nvfp4_plugins import record
from nvfp4_plugins.standins.environment import python_path

_names = map(str, itertools.count())
_HEADLESS = """
import argparse
from vllm.entrypoints.cli.serve import run_headless
from vllm_groups import arguments
run_headless(argparse.Namespace(**vars(arguments({folder!r}, **{changes!r})), api_server_count=0))
"""


def arguments(folder, **changes):
    from vllm import AsyncEngineArgs

    settings = {
        "quantization": record.METHOD,
        "data_parallel_size": 2,
        "enable_expert_parallel": True,
        "skip_tokenizer_init": True,
        "logprobs_mode": "processed_logprobs",
        "kv_cache_memory_bytes": 64 << 20,
        "gpu_memory_utilization": 0.05,
        "max_model_len": 256,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 96,
        "enable_prefix_caching": False,
        "enforce_eager": True,
    }
    return AsyncEngineArgs(str(folder), **settings | changes)


async def ask(llm, rank, prompt, tokens):
    from vllm import SamplingParams

    settings = SamplingParams(max_tokens=tokens, logprobs=0, ignore_eos=True, detokenize=False)
    outputs = llm.generate({"prompt_token_ids": prompt}, settings, next(_names), data_parallel_rank=rank)
    out = [output async for output in outputs][-1].outputs[0]
    return [*prompt, *out.token_ids], [step[token].logprob for token, step in zip(out.token_ids, out.logprobs)]


async def gap(llm, model, *lengths_by_rank):
    """Sends each rank prompts of its lengths. The responses end at different steps."""
    requests = [(rank, prompt) for rank, lengths in enumerate(lengths_by_rank) for prompt in random_prompts(lengths)]
    return gaps(model, await asyncio.gather(*(ask(llm, *request, 4 + n) for n, request in enumerate(requests))))


@contextlib.contextmanager
def _second_machine(folder, changes):
    """Starts the second rank as `vllm serve --headless` does, and yields the first one's changes."""
    changes |= {"data_parallel_size_local": 1, "data_parallel_rpc_port": free_port()}
    changes |= {"data_parallel_address": "127.0.0.1"}
    own_machine("second")
    code = _HEADLESS.format(folder=str(folder), changes={**changes, "data_parallel_start_rank": 1})
    process = psutil.Popen([sys.executable, "-c", code], stdin=subprocess.DEVNULL)
    own_machine("first")
    try:
        yield changes
    finally:
        for started in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                started.kill()
        process.wait()


def serve(folder, function, two_machines=False, **changes):
    """Runs `await function(llm)` on an engine. As two machines, both ranks take the first GPU."""
    from vllm.v1.engine.async_llm import AsyncLLM

    async def run(changes):
        llm = AsyncLLM.from_engine_args(arguments(folder, **changes))
        try:
            await asyncio.wait_for(function(llm), 300)
        finally:
            llm.shutdown()

    variables = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", "PYTHONPATH": python_path(ROOT / "tests" / "support")}
    placed = _second_machine(folder, changes) if two_machines else contextlib.nullcontext(changes)
    with mock.patch.dict(os.environ, variables), placed as changes:
        asyncio.run(run(changes))
