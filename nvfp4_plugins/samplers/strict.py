"""The learner's own converted transformers model, for an engine to drive, on one rank or on several.

Ranks split the outputs of each linear and gather them, so no sum crosses ranks and no bit depends on their number.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import record
from ..models import strict
from ..models.layout import skeleton
from ..ops import strict as ops
from ..ranks import Ranks, check_heads
from ..spec import ExecutionSpec
from ..sync.manifest import Manifest
from .experts import StoredExperts


class _Rows(nn.Module):
    """Some of a linear's outputs. With `ranks` it returns those of them all."""

    def __init__(self, whole: nn.Linear, rows: range, ranks: Ranks | None) -> None:
        super().__init__()
        self.rows, self._ranks = slice(rows.start, rows.stop), ranks
        self.weight = nn.Parameter(whole.weight[self.rows])
        self.bias = None if whole.bias is None else nn.Parameter(whole.bias[self.rows])

    def forward(self, x: Tensor) -> Tensor:
        y = ops.linear(x, self.weight, self.bias)
        return self._ranks.join(y) if self._ranks else y


class StrictModel(nn.Module):
    def __init__(self, config: Any, spec: ExecutionSpec, ranks: Ranks) -> None:
        super().__init__()
        check_heads(config, ranks.size)
        self.config, self.model, self._ranks = config, skeleton(record.as_trained(config)), ranks
        self.manifest = Manifest(self.model, spec)

        # The BF16 experts are dropped while they are still on the meta device.
        for layer in self.manifest.layers.values():
            self.model.set_submodule(layer.source, nn.Identity())
        self.heads, self.kv_heads = (max(1, n // ranks.size) for n in _head_counts(config))
        if ranks.size > 1:
            self._split_linears(config)
        self.model.to_empty(device=torch.get_default_device()).requires_grad_(False).tie_weights()
        for index, layer in self.manifest.layers.items():
            shape = layer.experts, layer.hidden, layer.inner
            self.model.set_submodule(layer.source, StoredExperts(index, shape, layer.spec, ranks))
        strict.install(self.model)

    def _split_linears(self, config: Any) -> None:
        ranks, (heads, kv_heads) = self._ranks, _head_counts(config)
        for name, module in list(self.model.named_modules()):
            if not isinstance(module, nn.Linear) or f"{name}.weight" in self.manifest.tied:
                continue
            outputs = module.out_features
            if name.endswith(("q_proj", "k_proj", "v_proj")):
                # Each rank attends with its own heads. Where key heads are too few, several ranks hold each.
                total, own = (heads, self.heads) if name.endswith("q_proj") else (kv_heads, self.kv_heads)
                first, size = ranks.rank * total // ranks.size, outputs // total
                self.model.set_submodule(name, _Rows(module, range(first * size, (first + own) * size), None))
            elif outputs % ranks.size == 0:
                self.model.set_submodule(name, _Rows(module, ranks.share(outputs), ranks))

    def attention_modules(self) -> list[Any]:
        return [layer.self_attn for layer in self.model.base_model.layers]

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(input_ids)

    def decode(self, embeddings: Tensor, positions: Tensor, attend: Any) -> Tensor:
        """The last hidden states. `attend(module, q, k, v)` is the engine's attention, on this rank's heads."""

        def all_heads(module: Any, q: Tensor, k: Tensor, v: Tensor, cache: None) -> Tensor:
            return self._ranks.join(attend(module, q, k, v).view(len(q), -1))

        inputs = {"inputs_embeds": embeddings[None], "position_ids": positions[None]}
        return self.model.base_model(**inputs, use_cache=False, attend=all_heads).last_hidden_state[0]

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return strict.scaled(self.model.config, self.model.lm_head(hidden_states))

    @torch.no_grad()
    def load_dense(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Takes tensors that were checked against the manifest. Returns the names of the parameters that it wrote."""
        written = set()
        for name, tensor in tensors:
            source = self.manifest.dense[name].source
            path, _, attribute = source.rpartition(".")
            owner = self.model.get_submodule(path)
            getattr(owner, attribute).copy_(tensor[owner.rows] if isinstance(owner, _Rows) else tensor)
            written.add(f"model.{source}")
        return written


def _head_counts(config: Any) -> tuple[int, int]:
    return config.num_attention_heads, config.num_key_value_heads
