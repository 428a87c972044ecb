"""Builds the blocks that most families share, from the config fields that they share."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from ..blocks import (
    Attention,
    Block,
    Body,
    Convolution,
    DeltaNet,
    Description,
    Embedding,
    Experts,
    LatentAttention,
    Layer,
    Linear,
    Mlp,
    Moe,
    Norm,
    Rope,
    Router,
)

_CLASS_ENDINGS: dict[type[Block], tuple[str, ...]] = {
    Body: ("Model",),
    Rope: ("RotaryEmbedding",),
    Layer: ("DecoderLayer",),
    Norm: ("RMSNorm",),
    Attention: ("Attention",),
    LatentAttention: ("Attention",),
    Mlp: ("MLP",),
    Moe: ("SparseMoeBlock",),
    Router: ("TopKRouter",),
    Experts: ("Experts",),
}


def head_size(config: Any) -> int:
    """Returns `head_dim`, or the hidden size per attention head if the config has none."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def attention(
    config: Any,
    index: int,
    *,
    bias: bool = False,
    output_bias: bool = False,
    norms: Literal["head", "projection"] | None = None,
    clip: float | None = None,
    multiplier: float | None = None,
    centred: bool = False,
    gated: bool = False,
) -> Attention:
    """Builds the attention of layer `index`. `norms` says whether the QK norms span a head or the whole projection."""
    width, size = config.hidden_size, head_size(config)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads

    def projection(name: str, count: int, parts: int = 1) -> Linear:
        # A norm over all heads needs them all on every rank.
        return Linear(name, width, count * size * parts, None if norms == "projection" else count, bias)

    def norm(name: str, count: int) -> Norm | None:
        return Norm(name, size if norms == "head" else count * size, config.rms_norm_eps, centred) if norms else None

    return Attention(
        "self_attn",
        index,
        heads,
        kv_heads,
        size,
        projection("q_proj", heads, 2 if gated else 1),
        projection("k_proj", kv_heads),
        projection("v_proj", kv_heads),
        Linear("o_proj", heads * size, width, None, output_bias),
        norm("q_norm", heads),
        norm("k_norm", kv_heads),
        clip,
        multiplier,
        gated,
    )


def mlp(config: Any, name: str, inner: int) -> Mlp:
    """Builds a dense SwiGLU layer with intermediate size `inner`."""
    gate, up = (Linear(part, config.hidden_size, inner, None) for part in ("gate_proj", "up_proj"))
    return Mlp(name, gate, up, Linear("down_proj", inner, config.hidden_size, None))


def moe(
    config: Any,
    experts: int,
    inner: int,
    *,
    names: tuple[str, str] = ("mlp", "gate"),
    shared: Mlp | None = None,
    shared_gate: Linear | None = None,
    **routing: Any,
) -> Moe:
    """Builds an MoE layer. `names` are its own and its router's, and `routing` holds the optional fields of
    `Router`.
    """
    router = Router(names[1], config.hidden_size, experts, config.num_experts_per_tok, **routing)
    return Moe(names[0], router, Experts("experts", experts, config.hidden_size, inner), shared, shared_gate)


def layer(
    config: Any,
    attention: Attention | LatentAttention | DeltaNet,
    mlp: Mlp | Moe,
    branch_scale: float = 1.0,
    centred: bool = False,
) -> Layer:
    """Builds a pre-norm decoder layer around a token mixer and an MLP or MoE layer."""
    first, second = (
        Norm(name, config.hidden_size, config.rms_norm_eps, centred)
        for name in ("input_layernorm", "post_attention_layernorm")
    )
    return Layer(f"layers.{attention.layer}", first, attention, second, mlp, branch_scale)


def model(
    config: Any,
    prefix: str,
    layers: Sequence[Layer],
    *,
    endings: Mapping[type[Block], tuple[str, ...]] | None = None,
    embedding_scale: float = 1.0,
    logits_divisor: float = 1.0,
    centred: bool = False,
) -> Description:
    """Builds a whole model's description around its layers.

    transformers' class for each block is named `prefix` plus an ending. `endings` overrides the usual endings.
    """
    folder = config.model_type.removesuffix("_text")
    stem = f"transformers.models.{folder}.modeling_{folder}.{prefix}"
    classes = {kind: tuple(stem + end for end in ends) for kind, ends in {**_CLASS_ENDINGS, **(endings or {})}.items()}
    classes |= {Linear: ("torch.nn.modules.linear.Linear",), Embedding: ("torch.nn.modules.sparse.Embedding",)}
    classes[Convolution] = ("torch.nn.modules.conv.Conv1d",)
    # Compute the frequencies afresh: a loaded model's may have been cast to BF16, or be on the meta device.
    with torch.device("cpu"):
        rotary = pkgutil.resolve_name(classes[Rope][0])(config)
    width, vocabulary = config.hidden_size, config.vocab_size
    body = Body(
        "model",
        Embedding("embed_tokens", vocabulary, width, embedding_scale),
        Rope("rotary_emb", tuple(rotary.inv_freq.tolist()), rotary.attention_scaling),
        tuple(layers),
        Norm("norm", width, config.rms_norm_eps, centred),
    )
    return Description("", body, Linear("lm_head", width, vocabulary, None), classes, logits_divisor)
