"""The sampler's side: FlashInfer's TRT-LLM MoE with a scale for each token, on our packed bytes."""

import dataclasses
import functools
import os
from collections.abc import Mapping

import torch
from torch import Tensor

from .. import log
from ..format import BLOCK, TILE_ROWS, TILE_VALUES, named_parts
from ..ops.experts import pack_experts
from ..selfcheck.compare import quantizer_fault, result_fault
from ..selfcheck.inputs import EXPERTS, Noise
from ..spec import ExecutionSpec
from . import settings
from .patch_points import FLASHINFER

TOLERANCE = 0.06
"""The allowed relative L2 error. Rounding SwiGLU differently gives 3 to 5%, and a wrong FC2 quantizer 7 to 9%."""

Parts = Mapping[tuple[str, str], Tensor]
"""A layer's tensors by projection and part, in the shapes of `PackedWeight` and the order of `lay_out`."""


def start(spec: ExecutionSpec, hidden: int, inner: int, device: torch.device) -> None:
    """Checks that FlashInfer can run this model here, and sets its environment variables. Raises SettingError
    if not.
    """
    settings.check_variables(variables := settings.sampler_variables(spec), os.environ)
    settings.check_widths(hidden, inner)
    settings.check_library(FLASHINFER, device)
    os.environ.update(variables)


def lay_out(projection: str, part: str, experts: Tensor, target: Tensor, first: int) -> None:
    """Writes a part of `PackedWeight` into the target's experts from `first` on, in FlashInfer's order."""
    held = slice(first, first + len(experts))
    if part == "outer_scale":
        # Experts go last, so that the target starts with one scale for each.
        target.view(-1, len(target))[:, held] = experts.T
        return
    order = _order(projection, part, experts.shape[1], experts.shape[2], target.device)
    torch.index_select(experts.to(target.device).flatten(1, 3), 1, order, out=target[held].flatten(1, 3))


def _order(projection: str, part: str, row_tiles: int, columns: int, device: torch.device) -> Tensor:
    """Returns the source index of each run of 64 values. It is not cached, as the engine's sleep would discard it."""
    order = torch.arange(row_tiles * columns * TILE_ROWS, device=device).view(row_tiles, columns, TILE_ROWS)
    order = order.transpose(1, 2).flatten(0, 1)
    if projection == "gate_up_proj":
        gate, up = order.chunk(2)
        order = torch.stack([up, gate], 1)
    # The epilogue takes every 32 rows as 8 by 4, transposed.
    order = order.reshape(-1, 8, 4, columns).transpose(1, 2)
    if part == "block_scales":
        # The tensor cores' tiles of 128 rows by 4 scales.
        order = order.reshape(row_tiles, 4, 32, columns).permute(0, 3, 2, 1)
    return order.flatten()


def quantize_tokens(hidden: Tensor, spec: ExecutionSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes hidden [T, H] with FlashInfer, to codes [T, H/2], block scales [T, H/16] and per-token outer scales."""
    import flashinfer

    codes, scales, outer = flashinfer.nvfp4_quantize(
        hidden,
        1 / (6 * (256 if spec.four_over_six else 448)),
        sfLayout=flashinfer.SfLayout.layout_linear,
        per_token_activation=True,
    )
    return codes, scales.view(torch.float8_e4m3fn).view(len(hidden), -1), outer


def experts(
    hidden: Tensor, index: Tensor, weights: Tensor, parts: Parts, held: range, total: int, spec: ExecutionSpec
) -> Tensor:
    """Returns the contribution [T, H] of this rank's `held` experts, out of `total`, to the layer's output."""
    from flashinfer.fused_moe import trtllm_fp4_block_scale_routed_moe

    def operand(projection: str) -> tuple[Tensor, Tensor, Tensor]:
        codes, scales, outer = (parts[projection, part] for part in ("codes", "block_scales", "outer_scale"))
        shape, k = outer.shape, codes.shape[2] * TILE_VALUES
        scales = scales.view(torch.float8_e4m3fn).view(*shape, k // BLOCK)
        return codes.view(*shape, k // 2), scales, outer.view(-1)[: len(held)]

    x, fc1, fc2 = quantize_tokens(hidden.contiguous(), spec), operand("gate_up_proj"), operand("down_proj")
    out = torch.empty_like(hidden, memory_format=torch.contiguous_format)
    trtllm_fp4_block_scale_routed_moe(
        topk_ids=(index.int().contiguous(), weights.bfloat16().contiguous()),
        routing_bias=None,
        hidden_states=x[0],
        hidden_states_scale=x[1],
        per_token_scale=x[2],
        gemm1_weights=fc1[0],
        gemm1_weights_scale=fc1[1],
        output1_scale_scalar=fc1[2],
        output1_scale_gate_scalar=fc1[2],
        gemm1_bias=None,
        gemm1_alpha=None,
        gemm1_beta=None,
        gemm1_clamp_limit=None,
        gemm2_weights=fc2[0],
        gemm2_weights_scale=fc2[1],
        output2_scale_scalar=fc2[2],
        gemm2_bias=None,
        num_experts=total,
        top_k=index.shape[1],
        n_group=None,
        topk_group=None,
        intermediate_size=fc1[0].shape[1] // 2,
        local_expert_offset=held.start,
        local_num_experts=len(held),
        routed_scaling_factor=None,
        routing_method_type=1,  # Renormalize, as in vLLM. With given routes it only selects a pipeline.
        output=out,
    )
    return out


@functools.cache
def verify(spec: ExecutionSpec, hidden: int, inner: int, top_k: int, device: torch.device) -> None:
    """Raises SettingError unless FlashInfer's quantizer matches our bytes, and its MoE our output at these sizes."""
    noise = Noise(device)
    settings.require_passed(
        "FlashInfer's quantizer", quantizer_fault(lambda x: quantize_tokens(x, spec)[:2], "row", spec, noise)
    )

    ours = pack_experts(*noise.weights(hidden, inner), spec)
    # FlashInfer's kernels ship as binaries, and seem not to round FC1 before SwiGLU, so either rounding passes.
    layers = ours, dataclasses.replace(ours, spec=spec.replace(swiglu_cast="after"))
    parts = {}
    for projection in ("gate_up_proj", "down_proj"):
        for part, tensor in named_parts(getattr(ours, projection)).items():
            parts[projection, part] = torch.empty_like(tensor)
            lay_out(projection, part, tensor, parts[projection, part], 0)
    # Hold only some of the experts, as one rank among several does.
    held, total = range(EXPERTS, 2 * EXPERTS), 2 * EXPERTS * top_k
    for tokens in (16, 600):  # its tiles grow with the batch
        x, scores = noise.rows(tokens, hidden), noise.normal(tokens, total)
        scores[:, held.start] += 2
        weights, index = scores.softmax(-1).topk(top_k)
        got = experts(x, index, weights, parts, held, total, spec)
        allowed = (layer(x, index - held.start, weights) for layer in layers)
        settings.require_passed("FlashInfer's MoE", result_fault(got, allowed, TOLERANCE))
    log.say("FlashInfer's quantizer and MoE passed their checks on this GPU")
