"""Runs the strict decoder in Megatron's `GPTModel`, in place.

The model keeps its parameters, their names and its embedding. Its inputs and outputs are those that the pipeline
schedule expects, except that the last stage returns hidden states for `score`.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, scatter_to_sequence_parallel_region
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...decoder import forward
from ...decoder.blocks import Description, Layer, Moe
from ...errors import SettingError
from ...models.images import check_text_only
from ...models.recompute import KeptAttention
from ...models.scoring import score_hidden
from ...plugins.hookspecs import Strict
from ...plugins.refusals import refuse
from . import mtp
from .experts import LINEARS, expert_weights, moe_layers
from .layer import Pass, owners, parameters, rms_norm, run_layer
from .settings import config_features, strict_obstacles
from .tokens import Tokens, context_share
from .weights import Shards, layer_weights, mismatch


def install(chunks: Iterable[nn.Module], description: Description, strict: Strict) -> None:
    """Replaces each chunk's forward with the strict decoder. All ranks must call it, before or after DDP wrapping.

    Raises `SettingError` if Megatron's config rules strict alignment out, or its model differs from `description`.
    """
    for chunk in chunks:
        outer, model = _unwrapped(chunk)
        refuse(config_features(vars(model.config), "Megatron's "))
        if obstacle := next(strict_obstacles(vars(model.config), description.body, "Megatron's "), None):
            raise SettingError(f"{obstacle} rules strict alignment out: change it, or use alignment=experts")
        # A rank sees only its own tokens, so Megatron must add up these gradients over the tensor-parallel ranks.
        for parameter in _replicated(model, description):
            parameter.sequence_parallel = model.config.sequence_parallel  # type: ignore[attr-defined]
        for part in (model.decoder, *([model.output_layer] if model.post_process else [])):
            for owner in owners(part):
                owner.forward = _nothing
        if model.mtp_process:
            mtp.prepare(model)
        device = next(model.parameters()).device
        frequencies = torch.tensor(description.body.rope.frequencies, dtype=torch.float32, device=device)
        model.nvfp4_description = description
        model.forward = functools.partial(_forward, model, strict, frequencies)
        if outer is not model:
            outer.forward = functools.partial(_text_only, model)


def _unwrapped(chunk: Any) -> tuple[Any, Any]:
    """Returns the model inside DDP's wrappers, and its `GPTModel`. They differ if there is a vision tower too."""
    while hasattr(chunk, "module"):
        chunk = chunk.module
    if not isinstance(model := getattr(chunk, "language_model", chunk), GPTModel):
        raise mismatch(f"is a {type(model).__name__} and no GPTModel")
    return chunk, model


def _nothing() -> None:
    pass


@torch.no_grad()
def _replicated(model: Any, description: Description) -> Iterator[Tensor]:
    """Yields the parameters that tensor parallelism replicates. Raises unless all parameters fit the description."""
    body, moes = description.body, moe_layers([model])
    if model.config.num_layers != len(body.layers):
        raise mismatch(f"has {model.config.num_layers} layers where config.json gives {len(body.layers)}")
    unread = {name: weight for name, weight in model.named_parameters() if not name.startswith("mtp.")}
    for name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        unread.pop(name, None)
    if model.post_process:
        _head(model, description)
        if (norm := unread.pop("decoder.final_layernorm.weight", None)) is None:
            raise mismatch("lacks decoder.final_layernorm.weight")
        yield norm
    for place, module in enumerate(model.decoder.layers):
        block, prefix = body.layers[module.layer_number - 1], f"decoder.layers.{place}."
        own = {name: unread.pop(prefix + name) for name, _ in module.named_parameters()}
        shards = Shards(own, model.pg_collection.tp, prefix)
        list(layer_weights(block, shards))
        routed = _routed(block.mlp, moes[module.layer_number - 1]) if isinstance(block.mlp, Moe) else set()
        unread |= {prefix + name: weight for name, weight in shards.unread.items() if weight not in routed}
        yield from shards.replicated
    if unread:
        raise mismatch(f"has {next(iter(unread))}, which config.json does not describe")


def _routed(block: Moe, module: Any) -> set[Tensor]:
    if (module.router.expert_bias is None) != (block.router.bias is None):
        raise mismatch("and config.json disagree on whether the router has a bias")
    groups = {projection: expert_weights(module, projection) for projection in LINEARS}
    for projection, shape in block.experts.tensors().items():
        if (held := (len(groups[projection]) * module.ep_group.size(), *groups[projection][0].shape)) != shape:
            raise mismatch(f"has experts of {held} where config.json gives {shape}")
    return {weight for group in groups.values() for weight in group}


def _head(model: Any, description: Description) -> Tensor:
    """Returns the LM head's whole weight, without the rows by which Megatron may pad the vocabulary."""
    tied, head = model.share_embeddings_and_output_weights, description.head
    own = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
    shards, padded = Shards({"weight": own}, model.pg_collection.tp, "output_layer."), model.vocab_size
    whole = shards.whole((max(padded, head.outputs), head.inputs), "weight")
    return whole if padded == head.outputs else whole[: head.outputs]


def _runs(config: Any, layers: Sequence[Any]) -> Iterator[tuple[Sequence[Any], bool]]:
    """Splits the layers into runs, and returns each with whether it is recomputed as a unit."""
    if config.recompute_granularity == "full":
        size, count = config.recompute_num_layers, len(layers)
        size, count = (1, size) if config.recompute_method == "block" else (size, count)
    else:
        # Our attention saves no scores. For any other module, recomputing the whole layer saves at least as much.
        parts = set(config.recompute_modules) if config.recompute_granularity == "selective" else set()
        size, count = 1, len(layers) if parts - {"core_attn"} else 0
    return ((layers[first : first + size], first < count) for first in range(0, len(layers), size))


def _run_layers(layers: Sequence[tuple[Layer, Any]], shared: Pass, recomputed: bool, hidden: Tensor) -> Tensor:
    for block, module in layers:
        hidden = run_layer(block, module, shared, recomputed, hidden)
    return hidden


@torch.compiler.disable  # a compiler would fuse away roundings that the sampler has
def _forward(
    model: Any, strict: Strict, frequencies: Tensor, input_ids: Tensor, position_ids: Tensor | None = None,
    attention_mask: Tensor | None = None, packed_seq_params: Any = None, **rest: Any,
) -> Tensor:  # fmt: skip
    """Replaces `GPTModel.forward`. Positions count from each sequence's start, and padding must be on the right."""
    targets = {name: rest.pop(name, None) for name in ("labels", "loss_mask")} if model.mtp_process else {}
    if given := [name for name, value in rest.items() if value is not None]:
        raise SettingError(f"strict alignment under Megatron takes no {given[0]}: use alignment=experts")
    body, config, groups = model.nvfp4_description.body, model.config, model.pg_collection
    hidden = model.decoder.input_tensor
    if model.pre_process:
        hidden = forward.scaled(model.embedding(input_ids, position_ids), body.embedding.scale)
        if config.sequence_parallel and not model.embedding.scatter_to_sequence_parallel:
            hidden = scatter_to_sequence_parallel_region(hidden, groups.tp)

    layers = [(body.layers[module.layer_number - 1], module) for module in model.decoder.layers]
    runs, training = list(_runs(config, layers)), model.training and torch.is_grad_enabled()
    tokens = Tokens(hidden, packed_seq_params, groups.tp_cp, groups.cp.size())
    # With a pipeline, several micro-batches in flight would each claim the same spare memory to keep attention in.
    keeps = groups.pp.size() == 1 and any(recomputed for _, recomputed in runs)
    waves = forward.waves(tokens.positions, frequencies.to(hidden.device), body.rope.scale)
    shared = Pass(strict, groups.tp, tokens, waves, KeptAttention(model, tokens.sequences, keeps))
    for run, recomputed in runs:
        if recomputed and training:
            hidden = checkpoint(_run_layers, run, shared, True, hidden, use_reentrant=False, preserve_rng_state=False)
        else:
            hidden = _run_layers(run, shared, False, hidden)

    if model.post_process:
        hidden = rms_norm(body.norm, hidden, parameters(model.decoder.final_layernorm)["weight"])
        if targets.get("labels") is None:
            return hidden
        layout = {
            "position_ids": position_ids,
            "attention_mask": attention_mask,
            "packed_seq_params": packed_seq_params,
        }
        return mtp.attach_loss(model, hidden, input_ids=input_ids, **layout, **targets)
    # The schedule frees a stage's output, so it must not be the input or a view.
    return hidden if layers else hidden.clone()


def _text_only(model: Any, input_ids: Tensor, packed_seq_params: Any = None, **rest: Any) -> Tensor:
    """Replaces the forward of a multimodal model, which gets whole padded rows and must pack and split them itself."""
    check_text_only(rest)
    ids = context_share(input_ids, packed_seq_params, model.pg_collection.cp) if model.pre_process else input_ids
    return model(ids, packed_seq_params=packed_seq_params, **rest)


def score(
    chunk: nn.Module, hidden: Tensor, labels: Tensor, temperature: float, limit: int | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """Returns each label's log-probability as a strict sampler computes it, and the entropy, in `labels`' shape.

    `hidden` is the last stage's output. `labels` are [batch, length], packed and split for context parallelism as the
    tokens are. `limit` and the `options` are those of `models.strict.score`.
    """
    model = _unwrapped(chunk)[1]
    description, group = model.nvfp4_description, model.pg_collection.tp
    parameters(model.output_layer)
    own = labels.T.chunk(group.size())[group.rank()]
    scores = score_hidden(description, own, temperature, limit, hidden, _head(model, description), **options)
    both = gather_from_sequence_parallel_region(torch.stack(scores, 2), tensor_parallel_output_grad=False, group=group)
    logprobs, entropy = both.permute(2, 1, 0).contiguous()
    return logprobs, entropy
