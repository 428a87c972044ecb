"""An SGLang engine whose scheduler answers the questions of a diagnosis."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
from sglang.srt.distributed import get_tp_group
from sglang.srt.entrypoints import engine
from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.managers.scheduler import Scheduler
from torch import Tensor

from ... import record
from ...models.layout import layer_index
from ...ops.experts import PackedExperts
from ...ranks import Ranks
from ...spec import ExecutionSpec
from ..frozen import Recorder, Recording, joined, replaced


class _Probe:
    def __init__(self, scheduler: Any) -> None:
        self._runner = scheduler.tp_worker.model_runner
        modules = self._runner.model.named_modules()
        self._layers: dict[Any, Any] = {
            layer_index(name): module for name, module in modules if hasattr(module, "w13_weight")
        }
        self._patches = contextlib.ExitStack()
        self._alone = get_tp_group().world_size == 1

    def spec(self) -> ExecutionSpec | None:
        return record.recorded_spec(self._runner.model.config)

    def experts(self, layer: int) -> PackedExperts | None:
        module = self._layers[layer]
        if hasattr(module, "nvfp4_store"):
            # Among several ranks they go to the CPU, so that the process that asks needs no other rank's GPU.
            device = module.w2_weight.device if self._alone else torch.device("cpu")
            return joined([module.nvfp4_store.packed()], device)
        # SGLang's other backends, and its CPU kernels, shuffle the weights, and its ranks slice them.
        plain = self._runner.server_args.moe_runner_backend in ("auto", "triton") and module.w2_weight.is_cuda
        plain &= self._runner.model.config.model_type != "gpt_oss"  # which interleaves gate and up
        return (
            PackedExperts(module.w13_weight.data, module.w2_weight.data, ExecutionSpec().unquantized())
            if plain and self._alone
            else None
        )

    def start_recording(self, tokens: int, rows: int) -> None:
        self._recorder = Recorder(tokens, rows)
        # A replayed graph calls no Python.
        for name in {"graph_runner", "decode_cuda_graph_runner"} & vars(self._runner).keys():
            self._patches.enter_context(replaced(self._runner, name, None))
        for index, module in self._layers.items():
            self._patches.enter_context(
                replaced(module, "forward", functools.partial(self._run, index, module.forward))
            )

    def _run(self, index: int, forward: Any, hidden: Tensor, *routes: Any) -> Tensor:
        """Runs the experts and records the call. Its inputs are copied first, as stock kernels may overwrite them."""
        ids, weights = routes if len(routes) == 2 else (routes[0].topk_ids, routes[0].topk_weights)
        x, ids, weights = (tensor.to("cpu", copy=True) for tensor in (hidden, ids, weights))
        output = forward(hidden, *routes)
        # SGLang's own layer leaves the sum over ranks to the model, unless it has `reduce_results`.
        self._recorder.add(index, x, ids, weights, output, not getattr(self._layers[index], "reduce_results", True))
        return output

    def stop_recording(self) -> dict[int, Recording]:
        self._patches.close()
        return self._recorder.recordings()


_probe_of = functools.cache(_Probe)


def _answer(scheduler: Any, request: Any) -> Any:
    """Replaces SGLang's RPC handler, which nothing else uses in this engine, and saves the answer to a file."""
    arguments = dict(request.parameters)
    question, folder = arguments.pop("question"), arguments.pop("folder")
    ranks, failure = Ranks(get_tp_group()), None
    try:
        torch.save(getattr(_probe_of(scheduler), question)(**arguments), Path(folder, str(ranks.rank)))
    except Exception as error:  # an uncaught error would end the scheduler
        failure = str(error) or repr(error)
    # Only the first rank replies, and it must wait until every rank has written its file.
    failure = ranks.first_text(failure)
    return RpcReqOutput(success=failure is None, message=failure or "")


def _run_scheduler(*arguments: Any, **keywords: Any) -> None:
    Scheduler.handle_rpc_request = _answer
    engine.run_scheduler_process(*arguments, **keywords)


class Engine(engine.Engine):
    """An SGLang engine whose scheduler process runs the probe."""

    run_scheduler_process_func = staticmethod(_run_scheduler)
