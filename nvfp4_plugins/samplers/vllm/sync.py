"""Connects a vLLM worker to the weight sync. All weights reach the model through our receiver, the first ones too."""

import functools
from typing import Any

from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import layerwise
from vllm.v1.worker.gpu_worker import Worker

from ... import record
from ...errors import SyncError
from ...patch_points import wraps
from ...ranks import Ranks
from ...sync.receiver import Receiver
from ...sync.updates import Updates
from ..weights import connect


def updates_of(model: Any) -> Updates:
    """Returns the model's `Updates`. The first call creates it, and routes the model's `load_weights` through it."""
    if not hasattr(model, "nvfp4_updates"):
        model.nvfp4_updates = connect(model, Ranks(get_tp_group()), getattr(model, "load_weights", None))
        model.load_weights = model.nvfp4_updates.load
    return model.nvfp4_updates


def receiver_of(worker: Any) -> Receiver | None:
    """Returns the worker's receiver, or None if the worker does not run our method."""
    return updates_of(worker.get_model()).receiver if worker.model_config.quantization == record.METHOD else None


def start_reload(model: Any) -> None:
    """Starts an update. Our vLLM patch calls this in place of the layerwise reload, which accepts missing weights."""
    updates_of(model).restart()


def finish_reload(model: Any) -> None:
    """Ends an update for our vLLM patch. Raises `SyncError` unless every rank's weights are complete."""
    updates_of(model).finish()


def take_over_loading(load_config: Any) -> None:
    """Routes vLLM's loader and reloads through the receiver. Call it in a worker, before the weights are read."""
    loader_class: type = type(get_model_loader(load_config))
    _wrap_loader(loader_class)
    _wrap_reloads()


@functools.cache
def _wrap_loader(loader_class: type) -> None:
    @wraps(loader_class, "load_weights")
    def load_weights(load: Any, loader: Any, model: Any, model_config: Any) -> None:
        if model_config.quantization != record.METHOD:
            load(loader, model, model_config)
        elif loader.load_config.load_format == "dummy":
            load(loader, model, model_config)
            updates_of(model)
        else:
            updates_of(model).load([])  # so that a loader that goes around `load_weights` fails the check below
            load(loader, model, model_config)
            updates_of(model).finish()


@functools.cache
def _wrap_reloads() -> None:
    """Refuses the reloads that would bypass the receiver, before they change anything."""

    @wraps(layerwise, "get_layerwise_info")
    def layerwise_info(get: Any, layer: Any) -> Any:
        # vLLM's reload calls this on the whole model first, before it moves the layers to the meta device.
        if hasattr(layer, "nvfp4_updates"):
            raise SyncError("vLLM's layer-by-layer reload cannot load packed experts: run `nvfp4 patch apply`")
        return get(layer)

    def only_checkpoint_format(position: int, update: Any, worker: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen = arguments[position] if len(arguments) > position else keywords.get("is_checkpoint_format", True)
        if not chosen and receiver_of(worker):
            raise SyncError(f"is_checkpoint_format=False would bypass the checks of {record.METHOD}: leave it out")
        return update(worker, *arguments, **keywords)

    wraps(Worker, "reload_weights")(functools.partial(only_checkpoint_format, 2))
    wraps(Worker, "start_weight_update")(functools.partial(only_checkpoint_format, 0))

    @wraps(Worker, "finish_weight_update")
    def finish_weight_update(finish: Any, worker: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return finish(worker, *arguments, **keywords)
        except SyncError:
            worker._weight_update_active = False  # before 0.36, vLLM would refuse to start another update
            raise
