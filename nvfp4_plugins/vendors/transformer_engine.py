"""The learner's side: Transformer Engine's grouped linears under its row-scaled NVFP4 recipe."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import log
from ..ops.experts import experts
from ..selfcheck.compare import quantizer_fault, result_fault
from ..selfcheck.inputs import Noise
from ..spec import ExecutionSpec
from . import settings
from .patch_points import TRANSFORMER_ENGINE

ROWS = 128
"""Each expert's rows are padded to a multiple of this, as Transformer Engine asks for NVFP4."""
TOLERANCE = 0.03
"""The allowed relative L2 error. Only the order of sums should differ; the wrong backward mode gives about 10%."""

Linear = Callable[[Tensor, list[int]], Tensor]
"""A grouped linear layer. It takes rows sorted by expert, and each expert's number of rows."""


def start(spec: ExecutionSpec, hidden: int, inner: int, device: torch.device) -> None:
    """Raises SettingError unless Transformer Engine is usable in this process and passes `verify`."""
    settings.check_variables(settings.learner_variables(spec), os.environ)
    settings.check_library(TRANSFORMER_ENGINE, device)
    verify(spec, hidden, inner, device)


@functools.cache
def recipe(spec: ExecutionSpec) -> Any:
    """Builds the NVFP4 recipe. Megatron's `recipe_attrs` would set fields after others were derived from them."""
    from transformer_engine.common.recipe import NVFP4BlockScaling

    return NVFP4BlockScaling(**settings.recipe_arguments(spec))


def expert_rows(fc1: Linear, fc2: Linear, rows: Tensor, counts: list[int], spec: ExecutionSpec) -> Tensor:
    """Returns FC2's output [rows, H] for rows sorted by expert, without the routing weights.

    The NVFP4 recipe is active only inside this call, so the rest of the model stays in BF16.
    """
    from transformer_engine.pytorch import autocast

    gaps = torch.tensor([-count % ROWS for count in counts], device="cpu")
    sizes = [count + gap for count, gap in zip(counts, gaps.tolist())]
    shifts = torch.stack([gaps.cumsum(0) - gaps, gaps.new_tensor(counts)]).to(rows.device, non_blocking=True)
    places = torch.arange(len(rows), device=rows.device) + shifts[0].repeat_interleave(shifts[1], output_size=len(rows))
    padded = rows.new_zeros(sum(sizes), rows.shape[1]).index_copy_(0, places, rows)
    with autocast(recipe=recipe(spec)):
        gate, up = fc1(padded, sizes).chunk(2, -1)
        return fc2(torch.nn.functional.silu(gate) * up, sizes).index_select(0, places)


def quantizers(spec: ExecutionSpec) -> list[Any]:
    """Returns the input quantizer and the weight quantizer that a linear layer builds from the recipe."""
    from transformer_engine.pytorch.quantization import RecipeState

    return RecipeState.create(recipe(spec), mode="forward", num_quantizers=3).make_quantizers()[:2]


def _bytes(quantizer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    quantizer.set_usage(rowwise=True, columnwise=False)
    parts = quantizer(x).get_metadata()
    return parts["rowwise_data"], parts["rowwise_scale_inv"]


def grouped_linear(weight: Tensor) -> Any:
    """Builds a Transformer Engine `GroupedLinear` with a copy of `weight`, [E, N, K]."""
    from transformer_engine.pytorch import GroupedLinear

    count, n, k = weight.shape
    linear = GroupedLinear(
        count, k, n, bias=False, params_dtype=weight.dtype, device=weight.device, init_method=torch.nn.init.zeros_
    )
    for parameter, matrix in zip(linear.parameters(), weight.detach(), strict=True):
        parameter.data.copy_(matrix)
    return linear


@functools.cache
@torch.enable_grad()
def verify(spec: ExecutionSpec, hidden: int, inner: int, device: torch.device) -> None:
    """Raises SettingError unless the quantizers match our bytes, and the layer our output and gradients.

    The sampler's weights come from our quantizer, so this check ensures that they are the ones the learner uses.
    """
    noise, name = Noise(device), "Transformer Engine's"
    for_input, for_weight = (functools.partial(_bytes, quantizer) for quantizer in quantizers(spec))
    settings.require_passed(f"{name} input quantizer", quantizer_fault(for_input, "row", spec, noise))
    settings.require_passed(f"{name} weight quantizer", quantizer_fault(for_weight, "expert", spec, noise))

    counts = [ROWS + 1, 0, 1, ROWS]
    index = torch.tensor([[expert] for expert, count in enumerate(counts) for _ in range(count)], device=device)
    rows, grad = noise.rows(len(index), hidden).requires_grad_(), noise.rows(len(index), hidden)
    gate_up, down = (weight.requires_grad_() for weight in noise.weights(hidden, inner))
    want = experts(rows, index, torch.ones_like(index, dtype=rows.dtype), gate_up, down, spec)
    wanted = torch.autograd.grad(want, (rows, gate_up, down), grad)

    fc1, fc2 = grouped_linear(gate_up), grouped_linear(down)
    got = expert_rows(fc1, fc2, rows, counts, spec)
    settings.require_passed(f"{name} expert layer", result_fault(got, [want], TOLERANCE))
    of_rows, *of_matrices = torch.autograd.grad(got, (rows, *fc1.parameters(), *fc2.parameters()), grad)
    gradients = of_rows, torch.stack(of_matrices[: len(counts)]), torch.stack(of_matrices[len(counts) :])
    for of, theirs, ours in zip(("input", "FC1", "FC2"), gradients, wanted):
        settings.require_passed(f"{name} {of} gradient", result_fault(theirs, [ours], TOLERANCE))
    log.say(f"{name} quantizers and expert layer passed their checks on this GPU")
