"""The learner's own converted transformers model, as a vLLM model."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention

from ...errors import SyncError
from ...models import strict
from ...models.layout import checkpoint_names, find_experts, layer_count, layer_index, skeleton
from ...sync.store import StoredExperts
from .attention import Backend

# The names that checkpoints give to the matrices of one expert, and to those of all experts at once.
_SINGLE = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"} | {
    n: n for n in ("gate_proj", "up_proj", "down_proj")
}
_FUSED = {
    ".input_linear.weight": "gate_up_proj",
    ".output_linear.weight": "down_proj",
    ".experts.gate_up_proj": "gate_up_proj",
    ".experts.down_proj": "down_proj",
}


class StrictForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        config, spec = vllm_config.model_config.hf_config, vllm_config.quant_config.spec
        self.model = skeleton(config)
        self._names = {saved: name for name, saved in checkpoint_names(self.model, spec).items()}
        self._unloaded = set(self._names)

        # The BF16 experts are dropped while they are still on the meta device.
        shapes = {
            index: (name, module.down_proj.shape) for index, (name, module) in find_experts(self.model, spec).items()
        }
        for name, _ in shapes.values():
            self.model.set_submodule(name, nn.Identity())
        self.model.to_empty(device=torch.get_default_device()).requires_grad_(False).tie_weights()
        self._stores = {}
        for index, (name, shape) in shapes.items():
            experts = StoredExperts(index, shape, spec.for_layer(index, layer_count(config)))
            self.model.set_submodule(name, experts)
            self._stores[index] = experts.nvfp4_store
        strict.install(self.model)

        self.attention = nn.ModuleList(
            Attention(
                config.num_attention_heads,
                layer.self_attn.head_dim,
                layer.self_attn.scaling,
                config.num_key_value_heads,
                cache_config=vllm_config.cache_config,
                prefix=f"layers.{index}.attn",
                attn_backend=Backend,
            )
            for index, layer in enumerate(self.model.base_model.layers)
        )

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        embeddings = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        output = self.model.base_model(
            inputs_embeds=embeddings[None], position_ids=positions[None], use_cache=False, attend=self._attend
        )
        return output.last_hidden_state[0]

    def _attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, cache: None) -> Tensor:
        return self.attention[module.layer_idx](q, k, v)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return strict.logits(self.model, hidden_states)

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Loads a checkpoint's tensors in place, and returns the names of the dense parameters that it wrote."""
        written = set()
        for name, tensor in weights:
            if name in self._names:
                target = self.model.get_parameter(self._names[name])
                if target.shape != tensor.shape:
                    raise SyncError(f"{name} has shape {tuple(tensor.shape)}, not {tuple(target.shape)}")
                target.copy_(tensor)
                self._unloaded.discard(name)
                written.add(f"model.{self._names[name]}")
            elif not self._load_experts(name, tensor) and not name.endswith(("lm_head.weight", "rotary_emb.inv_freq")):
                raise SyncError(f"the sampler does not know the tensor {name}")
        return written

    def _load_experts(self, name: str, tensor: Tensor) -> bool:
        store = self._stores.get(layer_index(name))  # type: ignore[arg-type]
        single, fused = re.search(r"\.experts\.(\d+)\.(\w+)\.weight$", name), next(filter(name.endswith, _FUSED), None)
        if store and single and single[2] in _SINGLE:
            store.load(int(single[1]), _SINGLE[single[2]], tensor)
        elif store and fused:
            for expert, matrix in enumerate(tensor):
                store.load(expert, _FUSED[fused], matrix)
        else:
            return False
        return True

    def check_checkpoint_was_whole(self) -> None:
        if self._unloaded:
            raise SyncError(f"the checkpoint lacks {min(self._unloaded)}")
        for store in self._stores.values():
            store.finish_loading(required=True)
