"""Connects an SGLang model to the weight sync. SGLang's loaders silently drop unknown names, so writes are tracked."""

from collections.abc import Callable
from typing import Any

from sglang.srt.distributed import get_tp_group
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...ranks import Ranks
from ...sync.updates import Updates
from ...sync.writer import Tensors
from ..weights import connect, dense_parameters


class _Writes(TorchDispatchMode):
    """Records which storages are written to. Loaders write through `.data`, which version counters miss."""

    def __init__(self) -> None:
        super().__init__()
        self.addresses: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function._schema.is_mutable and isinstance(args[0], Tensor):
            self.addresses.add(args[0].untyped_storage().data_ptr())
        return function(*args, **(kwargs or {}))


def _reporting(model: Any) -> Callable[[Tensors], set[str]]:
    load, names = model.load_weights, set(dense_parameters(model))

    def load_and_report(tensors: Tensors) -> set[str]:
        with _Writes() as writes:
            load(tensors)
        parameters = ((name, tensor) for name, tensor in model.named_parameters() if name in names)
        return {name for name, tensor in parameters if tensor.untyped_storage().data_ptr() in writes.addresses}

    return load_and_report


def take_over_updates(model: Any) -> Updates:
    """Replaces the model's `load_weights`, which SGLang's first load and all its update endpoints call."""
    updates = connect(model, Ranks(get_tp_group()), _reporting(model) if hasattr(model, "load_weights") else None)
    model.load_weights, model.nvfp4_updates = updates.load, updates
    return updates
