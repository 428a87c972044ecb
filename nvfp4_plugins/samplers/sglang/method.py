"""Our experts as a method of SGLang's MoE layer."""

from typing import Any

from sglang.srt.distributed import get_tp_group
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import nn

from ... import record
from ...models.layout import layer_count
from ...ranks import Ranks
from ..method import ExpertsMethod
from ..settings import accept_layer
from .runner import get_runner


def choose_method(layer: nn.Module, prefix: str) -> Any:
    """Returns the quantization method for one of SGLang's layers. Raises `SettingError` for unsupported experts."""
    if not isinstance(layer, FusedMoE):
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
    moe, config = layer.moe_runner_config, get_runner().model_config.hf_config
    foreign = {
        "has no gate projection": not moe.is_gated,
        "clamps its SwiGLU": moe.swiglu_limit is not None or moe.gemm1_clamp_limit is not None,
        "applies the router weight to its input": moe.apply_router_weight_on_input,
        "scales its output, which SGLang's models do in several ways: use vLLM": (moe.routed_scaling_factor or 1) != 1,
    }
    index = accept_layer(prefix, moe.activation, foreign)
    spec = record.read_record(getattr(config, record.KEY)).for_layer(index, layer_count(config))
    return Nvfp4MoEMethod(index, spec, Ranks(get_tp_group()))


class Nvfp4MoEMethod(ExpertsMethod, FusedMoEMethodBase):
    """Runs the routed experts of SGLang's `FusedMoE` from an `ExpertStore`."""

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int, **unused: Any
    ) -> None:
        self.create_store(layer, num_experts, hidden_size, intermediate_size_per_partition * layer.moe_tp_size)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        routes = dispatch_output.topk_output
        out = self.run(layer, dispatch_output.hidden_states, routes.topk_ids, routes.topk_weights)
        return StandardCombineInput(hidden_states=out)
