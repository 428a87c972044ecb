"""Makes vLLM refuse requests while a worker holds no whole set of weights, and carry on once it does again.

An error in a worker's forward pass would end the engine, and CUDA graphs run no Python. So the engine core asks the
workers before it runs a batch, and ends the requests itself. Data-parallel ranks run each other's experts, so their
cores also ask one another.
"""

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import torch
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus
from vllm.v1.serial_utils import run_method

from ... import record
from ...errors import SettingError, SyncError
from ...patch_points import wraps

_REFUSAL = "the last weight update failed: "


class _Failed(NamedTuple):
    """A worker returns this in place of its SyncError, as vLLM treats a returned exception like a raised one."""

    message: str


def _is_ours(core: Any) -> bool:
    return core.vllm_config.model_config.quantization == record.METHOD


def _problem(worker: Any) -> str | None:
    from .sync import updates_of

    return updates_of(worker.get_model()).receiver.problem()


def _problem_and_version(worker: Any) -> tuple[str | None, int | None]:
    from .sync import updates_of

    return _problem(worker), updates_of(worker.get_model()).receiver.version


def _returning_errors(method: Any, worker: Any, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return run_method(worker, method, arguments, keywords)
    except SyncError as error:
        return _Failed(str(error))


def _call_workers(call: Any, core: Any, method: Any, *arguments: Any, **keywords: Any) -> list[Any]:
    if not _is_ours(core):
        return call(core, method, *arguments, **keywords)
    core.nvfp4_checked = False
    # If one worker raised, vLLM would leave the others' answers unread and mistake them for the next call's.
    answers = call(core, functools.partial(_returning_errors, method), *arguments, **keywords)
    for answer in answers:
        if isinstance(answer, _Failed):
            raise SyncError(answer.message)
    return answers


def _step(step: Any, core: Any) -> Any:
    """Wraps the core's step. It checks the workers only after an RPC, which may change weights, or after idling."""
    if not _is_ours(core):
        return step(core)
    if core.vllm_config.parallel_config.data_parallel_size > 1:
        problem = _problem_of_any_rank(core)
        return (_end_requests(core.scheduler, _REFUSAL + problem), False) if problem else step(core)
    # A paused scheduler reports no requests, so those that wait for the end of an update are kept.
    if not getattr(core, "nvfp4_checked", False) and core.scheduler.has_unfinished_requests():
        if problem := next(filter(None, core.model_executor.collective_rpc(_problem)), None):
            return _end_requests(core.scheduler, _REFUSAL + problem), False
        core.nvfp4_checked = True
    result = step(core)
    if not core.scheduler.has_unfinished_requests():
        core.nvfp4_checked = False
    return result


def _problem_of_any_rank(core: Any) -> str | None:
    """Returns why a data-parallel core must end its requests, or None. All cores that are stepping must call it.

    The cores can only meet here. An RPC reaches them between different steps, so a collective in one could deadlock.
    """
    if not hasattr(core, "dp_group"):
        raise SettingError(
            "data_parallel_size needs each core in its own process: unset VLLM_ENABLE_V1_MULTIPROCESSING"
        )
    has_requests = core.scheduler.has_unfinished_requests()
    if not (has_requests or core.engines_running):
        return None
    core.engines_running = True  # so that this core runs a dummy batch with the others, even if it ends its requests
    flags = torch.tensor([has_requests, not getattr(core, "nvfp4_checked", False)], dtype=torch.int32, device="cpu")
    torch.distributed.all_reduce(flags, group=core.dp_group)
    if not flags.all():
        return None
    by_core: list[Any] = [None] * core.dp_group.size()
    torch.distributed.all_gather_object(
        by_core, core.model_executor.collective_rpc(_problem_and_version), core.dp_group
    )
    problems, versions = zip(*(answer for answers in by_core for answer in answers))
    problem = next(filter(None, problems), None)
    if not problem and len(set(versions)) > 1:
        problem = f"the ranks hold the weight versions {list(versions)}: update all of them while generation is paused"
    core.nvfp4_checked = not problem
    return problem if has_requests else None


def _end_requests(scheduler: Any, message: str) -> dict[int, Any]:
    """Ends all unfinished requests with an error. Returns the outputs to send, by client index."""
    requests = [request for request in scheduler.requests.values() if not request.is_finished()]
    scheduler.finish_requests([request.request_id for request in requests], RequestStatus.FINISHED_ERROR)
    outputs: dict[int, Any] = {}
    for request in requests:
        sent = outputs.setdefault(request.client_index, EngineCoreOutputs(finished_requests=set()))
        sent.finished_requests.add(request.request_id)
        sent.outputs.append(
            EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ERROR, stop_reason=message)
        )
    return outputs


def guard_engine_core() -> None:
    """Makes the engine core end requests while the weights are invalid. Call it once, before a core is created."""
    wraps(EngineCore, "collective_rpc")(_call_workers)
    wraps(EngineCore, "step")(_step)
    wraps(EngineCore, "step_with_batch_queue")(_step)


def _unless_refused(output: Any) -> Any:
    for completion in getattr(output, "outputs", ()):
        if completion.finish_reason == "error" and str(completion.stop_reason).startswith(_REFUSAL):
            raise SyncError(completion.stop_reason)
    return output


def _generate(generate: Any, *arguments: Any, **keywords: Any) -> list[Any]:
    return list(map(_unless_refused, generate(*arguments, **keywords)))


async def _generate_async(generate: Any, *arguments: Any, **keywords: Any) -> AsyncIterator[Any]:
    async with contextlib.aclosing(generate(*arguments, **keywords)) as outputs:
        async for output in outputs:
            yield _unless_refused(output)


@functools.cache
def raise_refusals() -> None:
    """Makes vLLM's clients raise `SyncError` for a refused request. Call it in the client's process.

    Trainers would otherwise take a request that ended with an error for an empty answer.
    """
    from vllm import LLM
    from vllm.v1.engine.async_llm import AsyncLLM

    wraps(LLM, "generate")(_generate)
    wraps(LLM, "chat")(_generate)
    wraps(AsyncLLM, "generate")(_generate_async)
