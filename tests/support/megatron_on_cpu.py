"""Redirects Megatron's hard-coded uses of CUDA to the CPU. Import this before Megatron."""

import contextlib
import functools
from typing import Any

import torch

from nvfp4_plugins.patch_points import wraps
from nvfp4_plugins.standins import unpinned  # noqa: F401


def _returning(value: Any) -> Any:
    return lambda *arguments, **keywords: value


class _Idle:
    """Stands in for a CUDA stream or event. The CPU runs synchronously, so there is nothing to wait for."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    wait_stream = wait_event = synchronize = record = wait = _returning(None)

    def record_event(self) -> "_Idle":
        return self


def _on_cpu(make: Any) -> Any:
    @functools.wraps(make)
    def made(*arguments: Any, **keywords: Any) -> Any:
        if keywords.get("device") == "cuda":
            keywords["device"] = "cpu"
        return make(*arguments, **keywords)

    return made


for name in ("empty", "empty_like", "ones", "tensor", "zeros"):
    setattr(torch, name, _on_cpu(getattr(torch, name)))
vars(torch.cuda).update(
    Stream=_Idle,
    Event=_Idle,
    current_stream=_Idle,
    stream=_returning(contextlib.nullcontext()),
    current_device=_returning("cpu"),
    synchronize=_returning(None),
    is_current_stream_capturing=_returning(False),
    manual_seed=torch.default_generator.manual_seed,
    _lazy_call=lambda function: function(),
)
for module in (torch.cuda, torch.cuda.random):
    vars(module)["get_rng_state"] = lambda device=None: torch.get_rng_state()
    vars(module)["set_rng_state"] = torch.set_rng_state
vars(torch._C)["_cuda_setRNGState"] = torch.set_rng_state
for name, method in (("cuda", lambda self, *arguments, **keywords: self), ("record_stream", _returning(None))):
    setattr(torch.Tensor, name, method)


@wraps(torch.Tensor, "type")
def _(name_or_cast: Any, tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    """Reports CUDA type names, by which Megatron's optimizers tell a parameter's precision."""
    result = name_or_cast(tensor, *arguments, **keywords)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


@wraps(torch.distributed, "all_to_all_single")
def _(exchange: Any, *arguments: Any, **keywords: Any) -> Any:
    """Turns split sizes into lists, which Megatron's dispatcher does only when it copies them from a GPU."""
    return exchange(*arguments, **{key: x.tolist() if torch.is_tensor(x) else x for key, x in keywords.items()})
