"""Records what each of a trajectory's requests sampled, and with which settings and weights."""

import weakref
from typing import Any, NamedTuple

from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient

from ...truncation import Truncation
from ..requests import foreign_settings
from .batches import fetch
from .job import current_job
from .launch import read_truncation

_FIELD = "nvfp4_requests"


class Request(NamedTuple):
    """One request of a trajectory. `foreign` lists its sampling settings that the learner does not reproduce."""

    start: int
    """The position of its first sampled token in the trajectory, counting the prompt."""
    tokens: int
    version: int | None
    """The step whose weights computed those tokens, and all of their context."""
    foreign: list[str]


class _Log(list[list[Any]]):
    """A list that supports weak references, and is pickled as a plain list."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


_logs: weakref.WeakValueDictionary[str, _Log] = weakref.WeakValueDictionary()
"""Each trajectory's log. verl's tool loop keeps only the first turn's extra fields, so later turns share its log."""


def _log_of(trajectory: str) -> _Log:
    return _logs.setdefault(trajectory, _Log())


class Client(LLMServerClient):
    """Adds the job's min-p to each request, and logs the request in its output's extra fields."""

    async def generate(self, request_id: str, *, prompt_ids: Any, sampling_params: Any, **rest: Any) -> Any:
        rollout, truncation = self.config.actor_rollout_ref.rollout, current_job().truncation
        if truncation and truncation.min_p:
            sampling_params = {"min_p": truncation.min_p, **sampling_params}
        expected: Truncation = truncation or read_truncation(self.config)
        start, foreign = len(prompt_ids), foreign_settings(sampling_params, rollout.temperature, expected)
        output = await super().generate(request_id, prompt_ids=prompt_ids, sampling_params=sampling_params, **rest)
        log = output.extra_fields[_FIELD] = _log_of(request_id)
        log.append(list(Request(start, len(output.token_ids), output.extra_fields.get("global_steps"), foreign)))
        return output


class ResumingClient(FullyAsyncLLMServerClient, Client):
    """The client for partial rollouts. After a sync verl sends the rest as a new request, which `Client` logs too."""

    async def generate(self, request_id: str, **request: Any) -> Any:
        log = _log_of(request_id)
        output = await super().generate(request_id, **request)
        output.extra_fields[_FIELD] = log
        return output


def noting_requests(client: Any) -> Any:
    """Makes one of verl's own two clients log its requests, and returns it. Any other client stays as it is."""
    ours = {LLMServerClient: Client, FullyAsyncLLMServerClient: ResumingClient}
    client.__class__ = ours.get(type(client), type(client))
    return client


def read_requests(batch: Any) -> list[list[Request]]:
    """Returns each row's requests. A row has none if its agent loop has dropped the extra fields of its outputs."""
    rows = fetch(batch, "extra_fields", "num_turns").get("extra_fields")
    fields = [None] * len(batch) if rows is None else rows.tolist()
    return [[Request(*entry) for entry in (own or {}).get(_FIELD, ())] for own in fields]
