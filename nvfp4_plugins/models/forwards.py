"""The forwards that a strict model's modules get: each runs its block's step of the decoder.

A module is still called as a module: FSDP and ZeRO gather parameters in those calls, and hooks keep working.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..decoder import forward
from ..decoder.blocks import (
    Attention,
    Block,
    Body,
    Convolution,
    DeltaNet,
    Embedding,
    Experts,
    LatentAttention,
    Layer,
    Linear,
    Mlp,
    Moe,
    Multimodal,
    Norm,
    Rope,
    Router,
)
from ..decoder.forward import Decoder, Stream, Waves
from ..errors import SettingError
from ..operands import DeltaWeights
from ..ops import strict as ops
from . import mixers, states
from .batches import find_sequences
from .images import ABOUT_IMAGES, check_text_only, text_positions
from .mixers import Attend, Recur
from .recompute import KeptAttention

_RECOMPUTES_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)
"""Whether transformers checkpoints a layer inside its forward, which we replace, instead of around the call."""


class _Children(Decoder):
    """Runs a block's children by calling their modules."""

    def __init__(
        self, module: nn.Module, waves: Any = None, attend: Any = None, cache: Any = None, recur: Any = None
    ) -> None:
        self._module, self.waves, self._attend, self._cache, self._recur = module, waves, attend, cache, recur

    def _call(self, block: Any, x: Tensor) -> Tensor:
        return child(self._module, block)(x)

    linear = norm = mlp = moe = _call

    def attention(self, block: Attention | LatentAttention, x: Tensor) -> Tensor:
        return child(self._module, block)(x, self.waves, self._attend, self._cache)[0]

    latent_attention = attention

    def delta_net(self, block: DeltaNet, x: Tensor) -> Tensor:
        return child(self._module, block)(x, self._recur, self._cache)

    def recur(self, block: DeltaNet, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        def use(x: Tensor, taps: Tensor) -> Tensor:
            module: Any = self._module
            return self._recur(block, x, a, b, DeltaWeights(taps[:, 0], module.A_log, module.dt_bias), self._cache)

        return child(self._module, block.convolution)(x, use)

    def router(self, block: Router, x: Tensor) -> tuple[Tensor, Tensor | None]:
        module = child(self._module, block)
        return module(x), getattr(module, block.bias) if block.bias else None

    def experts(self, block: Experts, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        return getattr(self._module, block.name)(x, index, weights)

    def attend(self, block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        sinks = [self._module.sinks] if block.sinks else []
        return self._attend(block, q, k, v, self._cache, *sinks)

    def attend_latent(self, block: LatentAttention, q: Tensor, latent: Tensor) -> Tensor:
        def use(latent: Tensor, up: Tensor, bias: None) -> Tensor:
            return self._attend(block, q, latent, up, self._cache)

        return child(self._module, block.kv_up)(latent, use)


def child(parent: nn.Module, block: Block) -> Any:
    """Returns a block's module. A plain Linear or Embedding that replaced it, as after a resize, is bound again.

    Raises SettingError if anything else replaced it after the conversion.
    """
    module = getattr(parent, block.name)
    if not hasattr(module, "nvfp4_block"):  # FSDP's wrappers forward this attribute
        if type(module) is not {Linear: nn.Linear, Embedding: nn.Embedding}.get(type(block)):
            kind = f"{type(module).__module__}.{type(module).__name__}"
            raise SettingError(
                f"{block.name} became a {kind} after the conversion, and strict alignment does not compute that: "
                "convert the model again with alignment=experts"
            )
        bind(module, block)
    return module


def _linear(module: nn.Linear, x: Tensor, use: Callable[..., Any] = ops.linear) -> Any:
    """Calls `use` with the weight and bias. FSDP gathers them only during the module's call, so `use` runs
    inside it.
    """
    return use(x, module.weight, module.bias)


def _convolution(module: nn.Conv1d, x: Tensor, use: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return use(x, module.weight)


def _embedding(module: nn.Embedding, ids: Tensor) -> Tensor:
    return nn.Embedding.forward(module, ids).bfloat16()


def _norm(module: Any, x: Tensor) -> Tensor:
    block: Norm = module.nvfp4_block
    weight = forward.centred_factor(module.weight) if block.centred else module.weight
    return ops.rms_norm(x, weight, block.eps, block.centred)


def _router(module: Any, x: Tensor) -> Tensor:
    block: Router = module.nvfp4_block
    return forward.router_logits(block, x, module.weight, module.bias if block.biased else None)


@functools.lru_cache(16)
def _frequencies(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Caches the frequencies outside the model, where a dtype cast cannot round them and `to_empty` cannot lose
    them.
    """
    return torch.tensor(values, dtype=torch.float32, device=device)


def _rope(module: Any, x: Tensor, position_ids: Tensor) -> Waves:
    block: Rope = module.nvfp4_block
    position_ids = position_ids[0] if position_ids.dim() == 3 else position_ids
    return forward.waves(position_ids.expand(x.shape[:2]), _frequencies(block.frequencies, x.device), block.scale)


def _mlp(module: Any, x: Tensor) -> Tensor:
    return Decoder.mlp(_Children(module), module.nvfp4_block, x)


def _moe(module: Any, x: Tensor) -> Tensor:
    return Decoder.moe(_Children(module), module.nvfp4_block, x)


def _attention(module: Any, x: Tensor, waves: Waves, attend: Attend, cache: Any) -> tuple[Tensor, None]:
    """As with transformers' fused attention, there are no attention weights to return."""
    decoder = _Children(module, waves, attend, cache)
    decoder.int8_cache = module.nvfp4_int8_cache
    return Decoder.attention(decoder, module.nvfp4_block, x), None


def _latent_attention(module: Any, x: Tensor, waves: Waves, attend: Attend, cache: Any) -> tuple[Tensor, None]:
    return Decoder.latent_attention(_Children(module, waves, attend, cache), module.nvfp4_block, x), None


def _delta_net(module: Any, x: Tensor, recur: Recur, cache: Any) -> Tensor:
    return Decoder.delta_net(_Children(module, cache=cache, recur=recur), module.nvfp4_block, x)


def _layer(module: Any, hidden_states: Tensor, **keywords: Any) -> Tensor:
    if _RECOMPUTES_IN_FORWARD and module.gradient_checkpointing and module.training and torch.is_grad_enabled():
        keywords["cache"] = None  # otherwise the recomputation would append to it again
        return module._gradient_checkpointing_func(functools.partial(_branches, module, **keywords), hidden_states)
    return _branches(module, hidden_states, **keywords)


def _branches(module: Any, hidden_states: Tensor, *, position_embeddings: Waves, attend: Attend, **rest: Any) -> Tensor:
    decoder = _Children(module, position_embeddings, attend, _kv_cache(rest), rest.get("recur"))
    return decoder.layer(module.nvfp4_block, Stream(hidden_states)).total()


def _kv_cache(keywords: dict[str, Any]) -> Any:
    """The KV cache, which transformers passes as `past_key_values`, and in 5.27 as `cache`."""
    return keywords.get("cache", keywords.get("past_key_values"))


def _multimodal(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    check_text_only(keywords)
    text = {name: value for name, value in keywords.items() if name not in ABOUT_IMAGES}
    output = child(module, module.nvfp4_block.body)(*arguments, **text)
    if not isinstance(output, tuple):
        output.rope_deltas = output.image_outputs = output.video_outputs = None
    return output


def _body(
    module: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    *,
    attend: Attend | None = None,
    **rest: Any,
) -> Any:
    """Runs transformers' own base model with strict attention. Sequence parallelism passes its own `attend`."""
    tokens = inputs_embeds if input_ids is None else input_ids
    if tokens is None:
        raise ValueError("pass input_ids or inputs_embeds")
    if rest.get("is_causal") is False:
        raise SettingError("strict alignment computes causal attention only: drop is_causal=False")
    if past_key_values is not None:
        rest["past_key_values"] = past_key_values
    if position_ids is not None and position_ids.dim() == 3:
        position_ids = text_positions(position_ids)
    recurrent = module.nvfp4_block.mixers(DeltaNet)
    if attend is None:
        cache, asked = _kv_cache(rest), rest.get("use_cache")
        recomputes = module.gradient_checkpointing and module.training
        caches = cache is not None or ((module.config.use_cache if asked is None else asked) and not recomputes)
        sequences = find_sequences(tokens, attention_mask, position_ids, cache, caches)
        attend = functools.partial(mixers.attend, KeptAttention(module, sequences), len(tokens))
        if recurrent:
            rest["recur"] = functools.partial(mixers.recur, sequences, len(tokens))
            if cache is not None:
                states.check_unchanged(cache)
    elif recurrent:
        raise SettingError("strict delta nets do not run with sequence parallelism: use alignment=experts")
    for block in (module.nvfp4_block.embedding, module.nvfp4_block.rope, module.nvfp4_block.norm):
        child(module, block)
    output = type(module).forward(
        module,
        input_ids=input_ids,
        attention_mask=tokens.new_empty(0, 0, 0, 0),  # given four dimensions, transformers builds no mask
        position_ids=position_ids,
        inputs_embeds=None if inputs_embeds is None else inputs_embeds.bfloat16(),
        attend=attend,
        **rest,
    )
    for part in output if isinstance(output, tuple) else output.values():
        states.note_pass(part)
    return output


# The experts need no entry: under every alignment they dispatch through transformers' experts interface.
FORWARDS: dict[type[Block], Callable[..., Any]] = {
    Multimodal: _multimodal,
    Body: _body,
    Embedding: _embedding,
    Rope: _rope,
    Layer: _layer,
    Norm: _norm,
    Linear: _linear,
    Attention: _attention,
    LatentAttention: _latent_attention,
    DeltaNet: _delta_net,
    Convolution: _convolution,
    Mlp: _mlp,
    Moe: _moe,
    Router: _router,
}


@torch.compiler.disable  # a compiler would fuse away roundings that the sampler has
def _forward(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return FORWARDS[type(module.nvfp4_block)](module, *arguments, **keywords)


def bind(module: Any, block: Block) -> None:
    """Gives a module its block's step as its forward."""
    # Unlike a bound method, a partial can be pickled.
    module.nvfp4_block, module.forward = block, functools.partial(_forward, module)
