"""vLLM's CPU platform without its compiled library, which the official wheel lacks."""

import ctypes
import sys
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from vllm.platforms.cpu import CpuPlatform

from ..errors import SettingError
from .routing import topk_softmax


def _slot_mapping(query_starts: Tensor, positions: Tensor, tables: Tensor, slots: Tensor, page: int) -> None:
    owners = torch.repeat_interleave(query_starts.diff())
    positions = positions[: len(owners)]
    slots[: len(owners)] = tables[owners, positions // page].long() * page + positions % page


def _next_tokens(
    sampled: Tensor, discarded: Tensor, backup: Tensor, tokens: Tensor, counts: Tensor, *sizes: int
) -> None:
    counts.copy_((sampled >= 0).sum(1).masked_fill(discarded[: len(sampled)], 0))
    last = sampled.gather(1, (counts[:, None] - 1).clamp(min=0))[:, 0]
    tokens.copy_(torch.where(counts > 0, last, backup[: len(sampled)]))


def _last_kept_rows(ends: Tensor, counts: Tensor, starts: Tensor, rows: Tensor, rejected: Tensor, size: int) -> None:
    drafted = ends.diff(prepend=ends.new_zeros(1))
    rejected.copy_(torch.where(drafted > 0, drafted + 1 - counts, 0))
    rows.copy_(starts[1 : size + 1] - 1 - rejected)


def _advance_drafts(
    positions: Tensor, tables: Tensor, lengths: Tensor, new: Tensor, slots: Tensor, page: int, longest: int, pad: int
) -> None:
    beyond = positions + 1 >= longest
    new.copy_((positions + 1).masked_fill(beyond, 0))
    slots.copy_((tables.gather(1, new[:, None] // page)[:, 0].long() * page + new % page).masked_fill(beyond, pad))
    lengths.copy_((lengths + 1).clamp(max=longest).masked_fill(beyond, 1))


def _truncate(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


def _silu_and_mul(out: Tensor, x: Tensor) -> None:
    gate, up = x.chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def _copy_states(sources: Tensor, targets: Tensor, sizes: Tensor) -> None:
    for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist()):
        ctypes.memmove(target, source, size)


def _start_worker(memory_nodes: list[int]) -> None:
    if states := sys.modules.get("vllm.v1.worker.mamba_utils"):
        states.batch_memcpy = _copy_states  # type: ignore[attr-defined]
    if "openrlhf" in sys.modules:
        from . import openrlhf_group  # noqa: F401
    _allow_bf16_experts()


def _no_bf16_experts(*arguments: Any) -> None:
    raise SettingError("this vLLM's own BF16 experts need a GPU: use vLLM 0.24, or a spec with --no-control")


def _allow_bf16_experts() -> None:
    """Presets SiLU, as without the compiled library vLLM would build it at run time, which vLLM itself forbids."""
    if not find_spec("vllm.model_executor.layers.fused_moe.cpu_fused_moe"):
        torch.ops._C.prepack_moe_weight = _no_bf16_experts  # type: ignore[attr-defined]
        return
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.fused_moe.cpu_fused_moe import _CPU_MOE_ACT_FN, MoEActivation

    _CPU_MOE_ACT_FN[MoEActivation.SILU] = SiluAndMul.forward_native


class Platform(CpuPlatform):
    """vLLM's CPU platform, with PyTorch versions of its compiled operators and with our attention backend."""

    @classmethod
    def import_kernels(cls) -> None:
        torch.ops._C.init_cpu_memory_env = _start_worker  # type: ignore[attr-defined]
        torch.ops._C.compute_slot_mapping_kernel_impl = _slot_mapping  # type: ignore[attr-defined]
        torch.ops._C.cpu_topk_topp_exact = _truncate  # type: ignore[attr-defined]
        torch.ops._C.silu_and_mul = _silu_and_mul  # type: ignore[attr-defined]
        torch.ops._C.eagle_prepare_next_token_padded_kernel_impl = _next_tokens  # type: ignore[attr-defined]
        torch.ops._C.eagle_prepare_inputs_padded_kernel_impl = _last_kept_rows  # type: ignore[attr-defined]
        torch.ops._C.eagle_step_slot_mapping_metadata_kernel_impl = _advance_drafts  # type: ignore[attr-defined]
        torch.ops._moe_C.topk_softmax = topk_softmax  # type: ignore[attr-defined]

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        # Called only so that it raises for unsupported settings.
        super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        return "nvfp4_plugins.samplers.vllm.attention.Backend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
