"""Patches a scheduler's process, which holds one rank of one model. Other quantization methods are not affected."""

import functools
import pkgutil
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.sampler import Sampler
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.tp_worker import BaseTpWorker
from sglang.srt.model_executor import model_runner
from sglang.srt.model_loader import loader
from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterReal

from ... import record
from ...errors import SettingError, SyncError
from ...patch_points import wraps
from ...ranks import Ranks
from . import data_parallel, patch_points, windows
from .runner import set_runner

if TYPE_CHECKING:
    from ...sync.updates import Updates

VERSION_QUERY = "nvfp4.version"
"""`get_weights_by_name` answers this name with the version of the packed weights that the sampler holds."""

_updates: "Updates | None" = None
_data_parallel = False
_agreed_problem: str | None = None
"""Under data-parallel attention, what all ranks found when a request last met an unfinished update."""


def _start(start: Any, own: Any, server_args: Any, *arguments: Any, **keywords: Any) -> None:
    """Registers the strict model as a scheduler starts, and no earlier, as the registry imports all SGLang's models."""
    global _data_parallel
    if server_args.quantization == record.METHOD:
        from sglang.srt.models.registry import ModelRegistry

        from . import strict_model

        ModelRegistry.models[record.STRICT_ARCHITECTURE] = strict_model.StrictForCausalLM
        register_attention_backend(record.METHOD)(strict_model.Backend)
        if _data_parallel := data_parallel.groups(server_args) > 1:
            from .data_parallel_model import DataParallelForCausalLM

            ModelRegistry.models[record.STRICT_ARCHITECTURE] = DataParallelForCausalLM
            wraps(Scheduler, "process_input_requests")(_finish_together)
    start(own, server_args, *arguments, **keywords)


def _pad_config(pad: Any, model_config: Any, *arguments: Any) -> Any:
    """Skips the padding of head counts and widths for SGLang's CPU kernels, as we keep the learner's shapes."""
    return model_config if model_config.quantization == record.METHOD else pad(model_config, *arguments)


def _build_model(build: Any, model_config: Any, *arguments: Any, **keywords: Any) -> Any:
    """Attaches the receiver to the new model, before SGLang loads its weights in the same call."""
    global _updates
    model = build(model_config, *arguments, **keywords)
    if model_config.quantization == record.METHOD:
        from .sync import take_over_updates

        _updates = take_over_updates(model)
    return model


@functools.cache
def _use_strict_logprobs() -> None:
    from .sampling import sample_strictly

    wraps(Sampler, "forward")(sample_strictly)


def _load_model(load: Any, own: Any, *arguments: Any, **keywords: Any) -> None:
    if own.model_config.quantization != record.METHOD:
        return load(own, *arguments, **keywords)
    if own.server_args.quantization != record.METHOD:
        raise SettingError(f"an export that is not a local folder needs --quantization {record.METHOD}")
    from .strict_model import StrictForCausalLM

    set_runner(own)
    load(own, *arguments, **keywords)
    if _updates is None:
        raise SettingError(f"{record.METHOD} does not support load_format={own.server_args.load_format}: remove it")
    if own.server_args.load_format != "dummy":
        _updates.load([])  # so that a loader that goes around `load_weights` fails the check below
        _updates.finish()
    if isinstance(own.model, StrictForCausalLM):
        _use_strict_logprobs()
        own.model.shape_cache(own)
        if own.model_config.is_hybrid_swa:
            windows.release_in_sleep()


def _update(update: Any, updater: Any, named_tensors: Any, load_format: str | None = None) -> tuple[bool, str]:
    if _updates and load_format == "direct":
        return False, f"load_format=direct would bypass the checks of {record.METHOD}: leave it out"
    if _updates:  # a trainer may hand the tensors straight to the receiver, which `_admit` must still check
        _updates.unfinished = True
    return _answering(update, updater, named_tensors, load_format)


def _update_from_disk(update: Any, *arguments: Any, **keywords: Any) -> tuple[bool, str]:
    good, message = _answering(update, *arguments, **keywords)
    return (False, problem) if good and (problem := _problem()) else (good, message)


def _answering(update: Any, *arguments: Any, **keywords: Any) -> tuple[bool, str]:
    try:
        return update(*arguments, **keywords)
    except SyncError as error:  # an uncaught error would end the scheduler
        return False, str(error)


def _problem() -> str | None:
    try:
        if _updates and _updates.unfinished:
            _updates.finish()
    except SyncError as error:
        return str(error)
    return None


def _end_update(end: Any, updater: Any, **keywords: Any) -> str | None:
    return _problem() or end(updater, **keywords)


def _finish_together(process: Any, own: Any, requests: list[Any]) -> None:
    """Finishes a pending update on all ranks once any of them has a request, as only its own group will admit it."""
    global _agreed_problem
    if _updates and _updates.unfinished:
        work, _ = own._split_work_and_control_reqs(requests)
        if Ranks(own.tp_group).first_text("a request" if work else None):
            _agreed_problem = _problem()
    process(own, requests)


def _admit(admit: Any, own: Any, request: Any, *arguments: Any, **keywords: Any) -> None:
    """Finishes a pending update, and aborts the request if that fails. SGLang 0.5 has no call that ends an update."""
    if _updates and _updates.unfinished and (problem := _agreed_problem if _data_parallel else _problem()):
        request.set_finish_with_abort(f"the last weight update failed: {problem}")
    admit(own, request, *arguments, **keywords)


def _get_weights(get: Any, worker: Any, request: Any) -> Any:
    return [_updates.receiver.version] if _updates and request.name == VERSION_QUERY else get(worker, request)


def _release(release: Any, *arguments: Any, **keywords: Any) -> Any:
    """Waits for the GPU before memory is unmapped. SGLang has just launched copies of the model's buffers."""
    if _updates:
        torch.cuda.synchronize()
    return release(*arguments, **keywords)


def attach() -> None:
    """Wraps SGLang's model loading, weight updates, sleep and admission of requests. Call it once per process."""
    windows.attach()
    wraps(Scheduler, "__init__")(_start)
    wraps(model_runner.ModelRunner, "load_model")(_load_model)
    wraps(model_runner, "adjust_config_with_unaligned_cpu_tp")(_pad_config)
    wraps(loader, "_initialize_model")(_build_model)
    updater = pkgutil.resolve_name(patch_points.names().updater)
    wraps(updater, "update_weights_from_tensor")(_update)
    wraps(updater, "update_weights_from_disk")(_update_from_disk)
    if "end_weight_update" in patch_points.names().update_methods:
        wraps(updater, "end_weight_update")(_end_update)
    wraps(BaseTpWorker, "get_weights_by_name")(_get_weights)
    wraps(Scheduler, "_add_request_to_queue")(_admit)
    wraps(_TorchMemorySaverAdapterReal, "pause")(_release)
