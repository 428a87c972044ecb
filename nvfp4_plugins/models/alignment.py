"""Decides which level of alignment a run gets, and says why."""

from collections.abc import Iterable
from typing import Any

from ..errors import SettingError
from ..ops.strict import MAX_VOCABULARY
from ..spec import ExecutionSpec
from ..vendors.settings import OWN_KERNELS, check_spec

STRICT_FAMILIES = ("qwen3_moe", "qwen2_moe", "mixtral", "granitemoe")
_STATIC_ROPE = ("default", "linear", "yarn", "llama3")


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _obstacles(config: Any, spec: ExecutionSpec) -> list[str]:
    if config.model_type not in STRICT_FAMILIES:
        return [f"the model is {config.model_type} (strict covers {', '.join(STRICT_FAMILIES)})"]
    rope, size = config.rope_parameters["rope_type"], head_size(config)
    found = {
        "activation_scale=tensor ties a token to its batch (use row)": spec.activation_scale == "tensor",
        "the model has a sliding window (strict needs full attention)": getattr(config, "sliding_window", None),
        f"the model's RoPE is {rope} (strict covers {', '.join(_STATIC_ROPE)})": rope not in _STATIC_ROPE,
        f"the head size is {size} (strict needs a power of two from 16 to 256)": size not in (16, 32, 64, 128, 256),
        f"the vocabulary is too large (strict allows {MAX_VOCABULARY})": config.vocab_size > MAX_VOCABULARY,
        "the model has attention_dropout (set it to 0)": config.attention_dropout,
        "the model has router_jitter_noise (set it to 0)": getattr(config, "router_jitter_noise", 0),
    }
    return [text for text, holds in found.items() if holds]


def resolve_alignment(
    spec: ExecutionSpec, config: Any, obstacles: Iterable[str] = (), *, vendors: bool = False
) -> tuple[ExecutionSpec, str]:
    """Replaces `auto`, and returns the line that announces the result.

    `obstacles` are the host's settings that rule strict out, each with its remedy in brackets. `vendors` says
    whether the host can run the kernels of `quantizer`.
    """
    if spec.alignment == "quantizer":
        if not vendors:
            raise SettingError(f"alignment=quantizer needs verl's Megatron learner: train with that, or {OWN_KERNELS}")
        check_spec(spec)
        return spec, "alignment quantizer: Transformer Engine and FlashInfer share only their quantizers' bytes"
    against = "; ".join([*_obstacles(config, spec), *obstacles])
    if spec.alignment == "strict" and against:
        raise SettingError(f"alignment=strict cannot be met, as {against}. Change that, or use alignment=experts")
    if spec.alignment != "experts" and not against:
        return spec.replace(alignment="strict"), "alignment strict: every operation is shared"
    reason = f"strict is ruled out, as {against}" if against else "as set; alignment=auto would be strict"
    return spec.replace(alignment="experts"), f"alignment experts: only the expert layers are shared ({reason})"
