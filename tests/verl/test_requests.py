"""Each token's age, from the log that verl's own resuming client passes through."""

import asyncio
import gc
import types

import pytest
from omegaconf import OmegaConf
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient
from verl.workers.rollout.replica import TokenOutput

from nvfp4_plugins.learners.verl import requests
from nvfp4_plugins.learners.verl.ages import token_ages
from nvfp4_plugins.learners.verl.requests import Request, noting_requests
from nvfp4_plugins.truncation import Truncation


@pytest.mark.parametrize(
    ("made", "ages"),
    [
        ([(3, 2, 5), (5, 0, 6), (5, 3, 7)], [2, 2, 0, 0, 0]),  # resumed twice
        ([(3, 1, 6), (6, 9, 7)], [1, -1, -1, 0, 0]),  # with a tool's answer, and cut to length
        ([(3, 5, 4), (3, 2, 7)], [3] * 5),  # two contexts under one id
        ([(3, 5, None)], [-1] * 5),
    ],
)
def test_ages_follow_the_requests(made, ages):
    assert token_ages([Request(*own, []) for own in made], 3, 5, 7).tolist() == ages


def test_the_first_turns_output_gains_every_later_request(monkeypatch):
    """The server is scripted: a sync aborts the first turn, and the second turn passes a penalty."""
    script, seen = iter([(2, "aborted", 4), (1, "completed", 5), (3, "completed", 5)]), []

    async def generate(sampling_params, **request):
        tokens, reason, step = next(script)
        seen.append(sampling_params["min_p"])
        return TokenOutput(token_ids=[9] * tokens, stop_reason=reason, extra_fields={"global_steps": step})

    async def acquire(request_id, **request):
        return "server", types.SimpleNamespace(generate=types.SimpleNamespace(remote=generate))

    rollout = {"name": "vllm", "temperature": 1.0, "response_length": 50}
    client = noting_requests(FullyAsyncLLMServerClient(OmegaConf.create({"actor_rollout_ref": {"rollout": rollout}})))
    client._acquire_server, client._release_server = acquire, lambda *arguments, **keywords: None
    monkeypatch.setattr(requests, "current_job", lambda: types.SimpleNamespace(truncation=Truncation(min_p=0.1)))
    first = asyncio.run(client.generate("a", prompt_ids=[1] * 3, sampling_params={}))
    asyncio.run(client.generate("a", prompt_ids=[1] * 8, sampling_params={"presence_penalty": 1}))
    log = first.model_dump()["extra_fields"]["nvfp4_requests"]
    assert log == [[3, 2, 4, []], [5, 1, 5, []], [8, 3, 5, ["presence_penalty=1"]]] and seen == [0.1] * 3
    del first
    gc.collect()
    assert "a" not in requests._logs
