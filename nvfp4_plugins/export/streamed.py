"""Runs one forward pass while loading a single layer at a time, so that the whole model is never in memory."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..models.layout import skeleton
from ..models.loading import default_device
from .weights import Weights, release_memory

Experts = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Computes an expert layer from (layer, hidden, top_k_index, top_k_weights). Padding has the expert id -1."""


class _Delegate(nn.Module):
    def __init__(self, experts: Experts, layer: int, real: Tensor) -> None:
        super().__init__()
        self._experts, self._layer, self._real = experts, layer, real

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        index = top_k_index.masked_fill(~self._real.view(-1, 1), -1)
        return self._experts(self._layer, hidden, index, top_k_weights.bfloat16())


def _hollow(weights: Weights) -> Any:
    """Builds the model with parameters on the meta device, but with real values in buffers such as RoPE's."""
    model = skeleton(weights.source.config).eval().requires_grad_(False)
    model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty_like(buffer, device=default_device()))
    model.initialize_weights()
    return model


@torch.no_grad()
def forward(
    weights: Weights, sequences: list[list[int]], experts: Experts, label: str
) -> tuple[list[Tensor], Callable[[Tensor], Tensor]]:
    """Returns each sequence's last hidden states [tokens, width], and a function from those to log-probabilities."""
    model, device = _hollow(weights), default_device()
    ids = nn.utils.rnn.pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True)
    real = (torch.arange(ids.shape[1]) < torch.tensor([*map(len, sequences)])[:, None]).to(device)

    def load(names: list[str], *unused: Any) -> None:
        model.load_state_dict({name: weights.dense(name).to(device) for name in names}, strict=False, assign=True)

    def drop(module: nn.Module, *unused: Any) -> None:
        module.to("meta")
        release_memory()
        progress.update()

    for layer, (name, _) in weights.layers.items():
        model.set_submodule(name, _Delegate(experts, layer, real))
    groups: dict[str | None, list[str]] = {}
    for name in weights.names:
        found = re.match(r".*?\blayers\.\d+", name)
        groups.setdefault(found and found[0], []).append(name)
    load(groups.pop(None))
    model.tie_weights()
    for path, names in groups.items():
        model.get_submodule(path).register_forward_pre_hook(functools.partial(load, names))
        model.get_submodule(path).register_forward_hook(drop)
    with tqdm(desc=label, total=len(groups), unit="layer", leave=False, disable=None) as progress:
        # The padding is on the right, where causal attention needs no mask.
        states = model.base_model(input_ids=ids.to(device), use_cache=False).last_hidden_state
    head, scaling = model.get_output_embeddings(), getattr(model.config, "logits_scaling", 1)
    return [rows[keep] for rows, keep in zip(states, real)], lambda rows: (head(rows) / scaling).float().log_softmax(-1)
