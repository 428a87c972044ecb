"""Decides which level of alignment a run gets, and says why."""

from collections.abc import Iterable
from typing import Any

from ..decoder.families import has_delta_nets, has_latent_attention
from ..decoder.obstacles import in_config
from ..errors import SettingError
from ..spec import ExecutionSpec
from ..vendors.settings import OWN_KERNELS, check_spec


def _obstacles(config: Any, spec: ExecutionSpec) -> list[str]:
    tied = ["activation_scale=tensor ties a token to its batch (use row)"] if spec.activation_scale == "tensor" else []
    return [*tied, *in_config(config)]


def resolve_alignment(
    spec: ExecutionSpec, config: Any, obstacles: Iterable[str] = (), *, vendors: bool = False
) -> tuple[ExecutionSpec, str]:
    """Resolves `alignment=auto`. Returns the resolved spec, and a log line that states the result and its reason.

    `obstacles` are the trainer's or engine's settings that rule out strict alignment, each with its remedy in
    parentheses. `vendors` says whether the trainer can run `alignment=quantizer`. Raises SettingError if the spec asks
    for an alignment or a KV cache that cannot be provided.
    """
    against = "" if spec.alignment == "quantizer" else "; ".join([*_obstacles(config, spec), *obstacles])
    if spec.kv_cache == "int8" and (against or spec.alignment not in ("auto", "strict")):
        reason = against or f"alignment={spec.alignment} is set"
        raise SettingError(
            f"kv_cache=int8, which preset=fast includes, needs strict alignment. That is ruled out, as {reason}. "
            "Change that, or set kv_cache=bf16"
        )
    if spec.kv_cache == "int8" and (has_delta_nets(config) or has_latent_attention(config)):
        kind = "delta nets" if has_delta_nets(config) else "latent attention"
        raise SettingError(
            f"kv_cache=int8, which preset=fast includes, is not for models with {kind}: set kv_cache=bf16"
        )
    if spec.alignment == "quantizer":
        if not vendors:
            raise SettingError(f"alignment=quantizer needs verl's Megatron learner: train with that, or {OWN_KERNELS}")
        check_spec(spec)
        return spec, "alignment quantizer: Transformer Engine and FlashInfer share only their quantizers' bytes"
    if spec.alignment == "strict" and against:
        raise SettingError(f"alignment=strict cannot be met, as {against}. Change that, or use alignment=experts")
    if spec.alignment != "experts" and not against:
        return spec.replace(alignment="strict"), "alignment strict: every operation is shared"
    reason = f"strict is ruled out, as {against}" if against else "as set; alignment=auto would be strict"
    return spec.replace(alignment="experts"), f"alignment experts: only the expert layers are shared ({reason})"
