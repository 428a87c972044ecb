"""The part of a diagnosis that runs in each of vLLM's workers."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...models.layout import layer_index
from ...ops.experts import PackedExperts
from ...spec import ExecutionSpec
from ..frozen import Recorder, Recording, joined, replaced
from .patch_points import has_v1_runner


class Probe:
    """Reads and records the expert layers of one rank."""

    def __init__(self, worker: Any) -> None:
        self.worker, self.model = worker, worker.get_model()
        self.layers = {
            index: module
            for name, module in self.model.named_modules()
            if hasattr(module, "w13_weight") and (index := layer_index(name)) is not None
        }
        self._alone = worker.vllm_config.parallel_config.world_size == 1
        self._patches = contextlib.ExitStack()

    def spec(self) -> ExecutionSpec:
        return self.worker.vllm_config.quant_config.spec

    def experts(self, layer: int) -> PackedExperts | None:
        """Returns this rank's experts. Among several ranks they go to another process, and so are put on the CPU."""
        module = self.layers[layer]
        if hasattr(module, "nvfp4_store"):
            held = module.nvfp4_store.packed()
            return held if self._alone else joined([held], torch.device("cpu"))
        # vLLM's other backends shuffle the weights, its ranks slice them, and gpt-oss, with biases, interleaves them.
        plain = module.quant_method.unquantized_backend.name in ("TRITON", "CPU") and not module.moe_config.has_bias
        if not (plain and self._alone):
            return None
        return PackedExperts(module.w13_weight, module.w2_weight, ExecutionSpec().unquantized())

    def start_recording(self, tokens: int, rows: int) -> None:
        self._recorder = Recorder(tokens, rows)
        # A replayed graph calls no Python. Without keys the dispatcher runs the same kernels eagerly.
        if has_v1_runner():
            dispatcher = self.worker.model_runner.cudagraph_dispatcher
            self._patches.enter_context(replaced(dispatcher, "keys_initialized", False))
        for index, module in self.layers.items():
            for name, wrapper in _wrappers(module, functools.partial(self._recorder.add, index)).items():
                self._patches.enter_context(replaced(module, name, wrapper))

    def stop_recording(self) -> dict[int, Recording]:
        self._patches.close()
        return self._recorder.recordings()


_probe_of = functools.cache(Probe)


def answer(worker: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` with the worker's probe. This is what `collective_rpc` runs."""
    return function(_probe_of(worker), *arguments)


def _wrappers(module: Any, add: Callable[..., None]) -> dict[str, Any]:
    """Returns wrappers that report the experts' calls, by method name. Stock kernels' inputs are copied first."""
    if not hasattr(module, "forward_modular"):
        forward = module.forward

        def strict(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            add(x, ids, weights, output := forward(x, ids, weights))
            return output

        return {"forward": strict}
    forward_modular, forward_monolithic = module.forward_modular, module.forward_monolithic

    def modular(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **rest: Any) -> Tensor:
        add(x.clone(), topk_ids, topk_weights, output := forward_modular(x, topk_weights, topk_ids, **rest), True)
        return output

    def monolithic(x: Tensor, router_logits: Tensor, **rest: Any) -> Tensor:
        from vllm.model_executor.layers.fused_moe.cpu_fused_moe import select_experts

        # A monolithic kernel routes internally, so vLLM's PyTorch router recomputes what it chose.
        routing = ("top_k", "use_grouped_topk", "renormalize", "topk_group", "num_expert_group", "scoring_func")
        routing += ("custom_routing_function", "routed_scaling_factor", "e_score_correction_bias")  # type: ignore[assignment]
        weights, ids = select_experts(x, router_logits, **{name: getattr(module, name) for name in routing})
        add(x.clone(), ids, weights, output := forward_monolithic(x, router_logits, **rest), True)
        return output

    return {"forward_modular": modular, "forward_monolithic": monolithic}
