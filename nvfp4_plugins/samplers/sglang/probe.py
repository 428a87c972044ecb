"""An SGLang engine whose scheduler answers the questions of a diagnosis."""

import contextlib
import functools
from typing import Any
from unittest import mock

import torch
from sglang.srt.entrypoints import engine
from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.managers.scheduler import Scheduler
from torch import Tensor

from ... import record
from ...format import weight_from_parts, weight_parts
from ...models.layout import layer_index
from ...ops.experts import PackedExperts
from ...spec import ExecutionSpec


class _Probe:
    def __init__(self, scheduler: Any) -> None:
        self._runner = scheduler.tp_worker.model_runner
        modules = self._runner.model.named_modules()
        self._layers: dict[Any, Any] = {
            layer_index(name): module for name, module in modules if hasattr(module, "w13_weight")
        }
        self._patches = contextlib.ExitStack()
        self._calls: list[tuple[Any, ...]] = []

    def spec(self) -> ExecutionSpec | None:
        return record.recorded_spec(self._runner.model.config)

    def experts(self, layer: int) -> PackedExperts | None:
        module = self._layers[layer]
        if hasattr(module, "nvfp4_store"):
            # A parameter carries its loader, which cannot be pickled.
            held = module.nvfp4_store.packed()
            plain_parts = ([part.data for part in weight_parts(w)] for w in (held.gate_up_proj, held.down_proj))
            gate_up, down = map(weight_from_parts, plain_parts)
            extras = held.extras._make(part.data if isinstance(part, Tensor) else part for part in held.extras)
            return PackedExperts(gate_up, down, held.spec, extras)
        # SGLang's other backends, and its CPU kernels, shuffle the weights.
        plain = self._runner.server_args.moe_runner_backend in ("auto", "triton") and module.w2_weight.is_cuda
        plain &= self._runner.model.config.model_type != "gpt_oss"  # which interleaves gate and up
        return (
            PackedExperts(module.w13_weight.data, module.w2_weight.data, ExecutionSpec().unquantized())
            if plain
            else None
        )

    def start_watching(self) -> None:
        self._calls = []
        # A replayed graph calls no Python.
        for name in {"graph_runner", "decode_cuda_graph_runner"} & vars(self._runner).keys():
            self._patches.enter_context(mock.patch.object(self._runner, name, None))
        for index, module in self._layers.items():
            watched = functools.partial(self._watch, index, module.forward)
            self._patches.enter_context(mock.patch.object(module, "forward", watched))

    def _watch(self, index: int, forward: Any, hidden: Tensor, *routes: Any) -> Tensor:
        """Runs the experts and records copies of the tensors, as stock kernels and models may overwrite them."""
        ids, weights = routes if len(routes) == 2 else (routes[0].topk_ids, routes[0].topk_weights)
        inputs = [tensor.to("cpu", copy=True) for tensor in (hidden, ids, weights)]
        output = forward(hidden, *routes)
        self._calls.append((index, *inputs, output.to("cpu", copy=True)))
        return output

    def stop_watching(self) -> list[tuple[Any, ...]]:
        self._patches.close()
        return self._calls


_probe_of = functools.cache(_Probe)


def _answer(scheduler: Any, request: Any) -> Any:
    """Replaces SGLang's RPC handler, which nothing else uses in this engine, and saves the answer to a file."""
    arguments = dict(request.parameters)
    question, path = arguments.pop("question"), arguments.pop("path")
    try:
        torch.save(getattr(_probe_of(scheduler), question)(**arguments), path)
    except Exception as error:  # an uncaught error would end the scheduler
        return RpcReqOutput(success=False, message=str(error))
    return RpcReqOutput(success=True, message="")


def _run_scheduler(*arguments: Any, **keywords: Any) -> None:
    Scheduler.handle_rpc_request = _answer
    engine.run_scheduler_process(*arguments, **keywords)


class Engine(engine.Engine):
    """An SGLang engine whose scheduler process runs the probe."""

    run_scheduler_process_func = staticmethod(_run_scheduler)
