"""Our experts inside vLLM's own models, which is `experts` alignment."""

from typing import Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from ...errors import SettingError
from ...models.layout import layer_index
from ...spec import ExecutionSpec
from ...sync.store import ExpertStore

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def choose_method(layer: nn.Module, prefix: str, spec: ExecutionSpec, layers: int) -> Any:
    if not isinstance(layer, RoutedExperts):
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
    index, moe = layer_index(prefix), layer.moe_config
    foreign = {
        "is outside the decoder layers": index is None,
        f"uses {moe.activation.value}, not SiLU": moe.activation.value != "silu",
        "has biases": moe.has_bias,
        "clamps its SwiGLU": layer.swiglu_limit is not None,
        "applies the router weight to its input": layer.apply_router_weight_on_input,
    }
    for reason, holds in foreign.items():
        if holds:
            raise SettingError(f"the experts of this model are not supported: {prefix} {reason}")
    assert index is not None
    # The BF16 layers run our kernels too, so that they match the learner's.
    return Nvfp4MoEMethod(moe, index, spec.for_layer(index, layers))


class Nvfp4MoEMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, index: int, spec: ExecutionSpec) -> None:
        super().__init__(moe)
        self._index, self._spec = index, spec
        self._awaits_checkpoint = get_current_vllm_config().load_config.load_format != "dummy"

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int, **unused: Any
    ) -> None:
        sizes = num_experts, hidden_size, intermediate_size_per_partition
        store = layer.nvfp4_store = ExpertStore(layer, self._index, *sizes, self._spec)

        def load(param: Tensor, weight: Tensor, name: str, shard_id: str, expert_id: int, **unused: Any) -> bool:
            store.load(expert_id, _PROJECTIONS[shard_id], weight)
            return True

        layer.w13_weight.weight_loader = layer.w2_weight.weight_loader = layer.weight_loader = load

    def process_weights_after_loading(self, layer: Any) -> None:
        """Changes no weight, so hosts may repeat it after every sync."""
        layer.nvfp4_store.finish_loading(required=self._awaits_checkpoint)
        self._awaits_checkpoint = False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **unused: Any) -> Tensor:
        return layer.nvfp4_store.packed()(x, topk_ids, topk_weights)
