"""The strict model as a vLLM model, where some of its layers are delta nets."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec

from ... import record
from ...decoder.blocks import DeltaNet
from ...decoder.families import describe
from ...models.layout import transformers_config
from ...operands import DeltaWeights
from ...ops.delta_net import spare_taps, with_spare_taps
from .delta_net import CachedDeltaNet
from .strict_model import StrictForCausalLM


def _drafts(vllm_config: Any) -> int:
    return vllm_config.speculative_config.num_speculative_tokens if vllm_config.speculative_config else 0


def _page_size(block: DeltaNet, vllm_config: Any) -> int:
    """Returns the size of a sequence's state on one rank, in BF16 values."""
    ranks, spare = vllm_config.parallel_config.tensor_parallel_size, spare_taps(_drafts(vllm_config))
    return block.page_size(ranks) + spare * block.convolution.channels // ranks


class StrictHybridForCausalLM(StrictForCausalLM):
    """The model class that vLLM loads under strict alignment if the model has delta nets."""

    is_hybrid = supports_mrope = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.delta_nets = nn.ModuleDict(
            {
                str(block.layer): CachedDeltaNet(
                    _page_size(block, vllm_config), block.head_size, f"layers.{block.layer}.linear_attn"
                )
                for block in self.description.body.mixers(DeltaNet)
            }
        )

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        positions = positions[0] if positions.dim() == 2 else positions  # for text, multimodal RoPE's axes are equal
        return super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)

    def recur(self, block: DeltaNet, x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights) -> Tensor:
        weights = with_spare_taps(weights, _drafts(self._vllm_config))
        return self.delta_nets[str(block.layer)](x, a, b, weights)

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        return torch.arange(len(input_tokens)).expand(3, -1), 0

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> tuple[tuple[int]]:
        body = describe(transformers_config(record.as_trained(vllm_config.model_config.hf_config))).body
        return ((_page_size(body.mixers(DeltaNet)[0], vllm_config),),)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> tuple[torch.dtype]:
        return (torch.bfloat16,)

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Any]:
        """Returns the function with which prefix caching copies a state, here as one whole page."""
        return (get_temporal_copy_spec,)

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: Any) -> dict[Any, tuple[Any]]:
        """Returns the same function for each Mamba type. vLLM calls this form from 0.29 on."""
        return dict.fromkeys(mamba_types, cls.get_mamba_state_copy_func())
