"""Cuts the per-token work of vLLM's asynchronous engine for a trainer, which reads only whole responses.

By default vLLM decodes each token to text, twice if it has a log-probability, builds an output for it, and wakes the
request's task. All of that runs on one thread, which then limits the throughput of a large batch.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from vllm.sampling_params import RequestOutputKind


def without_text(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns arguments for `SamplingParams` with detokenization off, unless stop strings or the caller need it."""
    return {"detokenize": bool(settings.get("stop")), **settings}


class WholeResponses:
    """Wraps an `AsyncLLM`, and yields only the first few and the last of a request's cumulative outputs.

    verl takes the first as the sign that the engine has the request. With `FINAL_ONLY` its aborts would wait a minute.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def generate(self, prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(
            self._engine.generate(prompt, sampling_params, request_id, **options)
        ) as outputs:
            async for output in outputs:
                if sampling_params.output_kind == RequestOutputKind.CUMULATIVE and sampling_params.n == 1:
                    self._skip_to_end(request_id)
                yield output

    def _skip_to_end(self, request_id: str) -> None:
        processor = self._engine.output_processor
        for own_id in processor.external_req_ids.get(request_id, ()):
            processor.request_states[own_id].output_kind = RequestOutputKind.FINAL_ONLY
