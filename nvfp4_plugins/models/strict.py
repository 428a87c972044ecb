"""Gives the modules of one transformers model the strict operations. Learner and sampler both run the result.

Only instances change. What stays transformers' own is elementwise, and so does not depend on the batch:
the residual's addition, scalar multipliers, and the activations of shared experts.
"""

import functools
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops import strict as ops
from ..sequences import Sequences
from .batches import find_sequences

Attend = Callable[[Any, Tensor, Tensor, Tensor, Any], Tensor]
"""(attention module, q, k, v, transformers' cache) to the output. All tensors are [tokens, heads, size]."""

_SCORED_AT_ONCE = 4096


def _linear(self: nn.Linear, x: Tensor) -> Tensor:
    return ops.linear(x, self.weight, self.bias)


def _head(self: nn.Linear, x: Tensor, use: Callable[[Tensor, Tensor], Any] = ops.linear) -> Any:
    # FSDP gathers the weight for a call of the module, so whatever needs the weight runs inside that call.
    return use(x, self.weight)


def _embedding(self: nn.Embedding, ids: Tensor) -> Tensor:
    return nn.Embedding.forward(self, ids).bfloat16()


def _norm(self: Any, x: Tensor) -> Tensor:
    return ops.rms_norm(x, self.weight, self.variance_epsilon)


def _router(self: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits = ops.linear(hidden.reshape(-1, hidden.shape[-1]), self.weight)
    return logits, *ops.top_k(logits, self.top_k, getattr(self, "norm_topk_prob", True))


@functools.cache
def _returns_ids_first(forward: Any) -> bool:
    one = torch.ones(1, 1, device="cpu")
    return not forward(SimpleNamespace(weight=one, top_k=1), one)[0].is_floating_point()


def _granite_router(self: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """The order of its results depends on transformers' release."""
    return _router(self, hidden)[:: -1 if _returns_ids_first(type(self).forward) else 1]


def _cache(keywords: dict[str, Any]) -> Any:
    """Newer releases of transformers have renamed it."""
    return keywords.get("cache", keywords.get("past_key_values"))


def _rotary(self: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    angles = position_ids.expand(x.shape[:2]).reshape(-1, 1).float() * self.frequency_bits.view(torch.float32)
    waves = angles.double().cos(), angles.double().sin()
    return tuple((wave * self.attention_scaling).bfloat16() for wave in waves)


def _attention(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    attend: Attend,
    **rest: Any,
) -> tuple[Tensor, None]:
    x = hidden_states.flatten(0, 1)
    q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.q_proj, self.k_proj, self.v_proj))
    if hasattr(self, "q_norm"):
        q, k = self.q_norm(q), self.k_norm(k)
    out = attend(self, ops.rope(q, *position_embeddings), ops.rope(k, *position_embeddings), v, _cache(rest))
    return self.o_proj(out.view(*hidden_states.shape[:2], -1)), None


def _attend(sequences: Sequences, batch: int, module: Any, q: Tensor, k: Tensor, v: Tensor, cache: Any) -> Tensor:
    if cache is not None:
        new = (x.unflatten(0, (batch, -1)).transpose(1, 2) for x in (k, v))
        k, v = (x.transpose(1, 2).flatten(0, 1) for x in cache.update(*new, module.layer_idx))
    return ops.attention(q, k, v, sequences, module.scaling)


def _decoder(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    *,
    attend: Attend | None = None,
    **rest: Any,
) -> Any:
    """A sampler passes its own `attend`, which uses its paged cache."""
    tokens = inputs_embeds if input_ids is None else input_ids
    if tokens is None:
        raise ValueError("pass input_ids or inputs_embeds")
    if past_key_values is not None:
        rest["past_key_values"] = past_key_values
    if attend is None:
        sequences = find_sequences(tokens, attention_mask, position_ids, _cache(rest))
        attend = functools.partial(_attend, sequences, len(tokens))
    return type(self).forward(
        self,
        input_ids=input_ids,
        attention_mask=tokens.new_empty(0, 0, 0, 0),  # given four dimensions, transformers builds no mask
        position_ids=position_ids,
        inputs_embeds=None if inputs_embeds is None else inputs_embeds.bfloat16(),
        attend=attend,
        **rest,
    )


_BY_CLASS_SUFFIX: dict[str, Callable[..., Any]] = {
    "Linear": _linear,
    "RotaryEmbedding": _rotary,
    "Embedding": _embedding,
    "RMSNorm": _norm,
    "GraniteMoeTopKRouter": _granite_router,
    "TopKRouter": _router,
    "Attention": _attention,
}


def install(model: Any) -> None:
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        if suffix := next(filter(type(module).__name__.endswith, _BY_CLASS_SUFFIX), None):
            forwards[module] = _BY_CLASS_SUFFIX[suffix]
    forwards[model.base_model] = _decoder
    if isinstance(getattr(model, "lm_head", None), nn.Linear):
        forwards[model.lm_head] = _head
    for module, forward in forwards.items():
        module.forward = MethodType(forward, module)

    # The model's own frequencies may have been cast to BF16. Ours come from the config, and as integers no cast
    # touches them.
    rotary = model.base_model.rotary_emb
    with torch.device("cpu"):
        bits = type(rotary)(model.config).inv_freq.view(torch.int32)
    rotary.register_buffer(
        "frequency_bits", bits if rotary.inv_freq.is_meta else bits.to(rotary.inv_freq.device), False
    )


def _is_ours(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "__module__", None) == __name__


def is_installed(model: Any) -> bool:
    return _is_ours(model.base_model)


def remove(model: nn.Module) -> None:
    for module in filter(_is_ours, model.modules()):
        del module.forward


def scaled(config: Any, logits: Tensor) -> Tensor:
    return logits / config.logits_scaling if hasattr(config, "logits_scaling") else logits


def score(
    model: Any, labels: Tensor, temperature: float, limit: int | None = None, *, recompute: bool = False, **inputs: Any
) -> tuple[Tensor, Tensor]:
    """The log-probability that a strict sampler gives each label, and the entropy, in the shape of `labels`.

    `limit` masks the ids from there on. With `recompute` the logits are not kept for the backward pass.
    """

    def chunk(hidden: Tensor, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        return ops.score(scaled(model.config, ops.linear(hidden, weight)), ids, temperature, limit)

    def whole(hidden: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        training = torch.is_grad_enabled()
        run = functools.partial(checkpoint, chunk, use_reentrant=False) if training and recompute else chunk
        size = labels.numel() if training and not recompute else _SCORED_AT_ONCE
        parts = [run(x, weight, ids) for x, ids in zip(hidden.flatten(0, 1).split(size), labels.flatten().split(size))]
        return tuple(torch.cat(part).view(labels.shape) for part in zip(*parts))

    return model.lm_head(model.base_model(**inputs, use_cache=False).last_hidden_state, whole)
