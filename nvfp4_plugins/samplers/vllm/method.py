"""Our experts as a method of vLLM's MoE layer."""

from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from ...ranks import Ranks
from ...spec import ExecutionSpec
from ..method import ExpertsMethod
from ..settings import accept_layer


def choose_method(layer: nn.Module, prefix: str, spec: ExecutionSpec, layers: int) -> Any:
    """Returns the quantization method for one of vLLM's layers. Raises `SettingError` for unsupported experts."""
    if not isinstance(layer, RoutedExperts):
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
    moe = layer.moe_config
    foreign = {
        "has biases": moe.has_bias,
        "clamps its SwiGLU": layer.swiglu_limit is not None,
        "applies the router weight to its input": layer.apply_router_weight_on_input,
    }
    index = accept_layer(prefix, moe.activation.value, foreign)
    # The BF16 layers run our kernels too, so that they match the learner's.
    return Nvfp4MoEMethod(moe, index, spec.for_layer(index, layers))


class Nvfp4MoEMethod(ExpertsMethod, FusedMoEMethodBase):
    """Runs vLLM's `RoutedExperts` from an `ExpertStore`."""

    def __init__(self, moe: Any, index: int, spec: ExecutionSpec) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        super().__init__(index, spec, Ranks(get_tp_group()))

    def create_weights(self, layer: Any, hidden_size: int, intermediate_size_per_partition: int, **unused: Any) -> None:
        self.create_store(layer, self.moe.num_experts, hidden_size, intermediate_size_per_partition * self.moe.tp_size)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **unused: Any) -> Tensor:
        return self.run(layer, x, topk_ids, topk_weights)
