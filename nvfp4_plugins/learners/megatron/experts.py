"""Runs a plugin's experts inside Megatron's MoE layers. The router, dispatcher and parameters stay Megatron's."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn

from ...errors import SettingError
from ...plugins.hookspecs import Experts, OnLinears
from ...plugins.refusals import refuse
from .settings import config_features

LINEARS = {"gate_up_proj": "linear_fc1", "down_proj": "linear_fc2"}
"""Megatron's name for each projection. It also puts gate before up, so its matrices have transformers' layout."""


def moe_layers(chunks: Iterable[nn.Module]) -> dict[int, Any]:
    """Returns this rank's MoE layers by their index in the whole model. Raises `SettingError` if unsupported."""
    layers = (module for chunk in chunks for module in chunk.modules() if isinstance(module, MoELayer))
    found = {layer.layer_number - 1: layer for layer in layers if not layer.is_mtp_layer}
    for layer in found.values():
        if type(layer.experts) not in (SequentialMLP, TEGroupedMLP):
            name = type(layer.experts).__name__
            raise SettingError(f"Megatron's experts are {name}: use a layer spec with TEGroupedMLP or SequentialMLP")
        # Before 0.19, experts without expert parallelism count as dense weights, which tensor parallelism would split.
        dense = getattr(expert_weights(layer, "down_proj")[0], "allreduce", True)
        if dense and (ranks := layer.config.tensor_model_parallel_size) > 1:
            raise SettingError(
                f"this megatron-core would not add up the experts' gradients over {ranks} tensor-parallel ranks: "
                "set expert_model_parallel_size above 1, or install megatron-core 0.19 or later"
            )
    return found


def _linears(module: Any, projection: str) -> list[Any]:
    owners = module.local_experts if isinstance(module, SequentialMLP) else [module]
    return [getattr(owner, LINEARS[projection]) for owner in owners]


def _weights(linear: Any) -> list[Tensor]:
    if hasattr(linear, "num_gemms"):
        return [getattr(linear, f"weight{index}") for index in range(linear.num_gemms)]
    return [linear.weight]


def expert_weights(layer: Any, projection: str) -> list[Tensor]:
    """Returns one projection's weight for each of this rank's experts."""
    return [weight for linear in _linears(layer.experts, projection) for weight in _weights(linear)]


def replace_experts(chunks: Iterable[nn.Module], experts: Experts | OnLinears) -> None:
    """Replaces the experts' forward in place. No parameter or module name changes, so this may follow DDP wrapping."""
    on_linears, experts = experts if isinstance(experts, OnLinears) else OnLinears({}, experts)
    for index, layer in moe_layers(chunks).items():
        refuse(config_features(vars(layer.config), "Megatron's "))
        if index in on_linears:
            _keep_linears(layer.experts, on_linears[index])
            continue
        for projection in LINEARS:
            for linear in _linears(layer.experts, projection):
                # The linear is still called, so that its hooks run: DDP waits there for an overlapped all-gather of the
                # weights.
                linear.forward = functools.partial(_weights, linear)
        layer.experts.forward = functools.partial(_forward, layer.experts, functools.partial(experts, index))


def _forward(module: Any, experts: Any, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
    """Runs the experts on rows that the dispatcher has sorted by expert, treating each row as a top-1 token."""
    ends = tokens_per_expert.to(rows.device, non_blocking=True).cumsum(0)
    ids = torch.bucketize(torch.arange(len(rows), device=rows.device), ends, right=True)
    ids = ids.masked_fill(ids == len(ends), -1)  # a dispatcher with a fixed buffer leaves unused rows

    groups = [[weight for linear in _linears(module, name) for weight in linear()] for name in LINEARS]
    return with_stacks(functools.partial(experts, rows, ids[:, None], probs.reshape(-1, 1)), groups), None


def with_stacks(compute: Callable[..., Tensor], groups: list[list[Tensor]]) -> Tensor:
    """Calls `compute` with each group of weights stacked into one tensor, [experts, ...]."""
    stacks = [torch.stack(group) for group in groups]
    # Saving the stacks would double each layer's weight memory, so the backward pass stacks them again.
    sources = {id(stack): group for stack, group in zip(stacks, groups)}
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sources.get(id(saved), saved.detach()), _restack):
        return compute(*stacks)


def _restack(saved: Tensor | list[Tensor]) -> Tensor:
    return saved if isinstance(saved, Tensor) else torch.stack([weight.detach() for weight in saved])


def _keep_linears(module: Any, compute: Any) -> None:
    if not isinstance(module, TEGroupedMLP):
        raise SettingError("Megatron's experts have no grouped linears to run a recipe in: set moe_grouped_gemm=True")
    # Megatron refreshes the cache of quantized weights only under its own fp4 or fp8, so here it would go stale.
    module.linear_fc1.disable_parameter_transpose_cache = module.linear_fc2.disable_parameter_transpose_cache = True

    def forward(rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        counts = tokens_per_expert.tolist()
        used = sum(counts)
        y = compute(lambda *x: module.linear_fc1(*x)[0], lambda *x: module.linear_fc2(*x)[0], rows[:used], counts)
        y = y * probs.reshape(-1, 1)[:used].to(y.dtype)
        return (y if used == len(rows) else nn.functional.pad(y, (0, 0, 0, len(rows) - used))), None

    module.forward = forward
