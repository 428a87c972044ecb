"""The `nvfp4` plugin's scorer, which gives a strict learner the sampler's log-probabilities."""

import functools
from typing import Any

from torch import Tensor

from ..decoder.blocks import Attention, LatentAttention
from ..models import strict
from ..models.batches import find_sequences
from ..models.images import check_text_only
from ..models.mixers import Attend
from ..models.recompute import KeptAttention
from ..ops.truncation import scorer
from ..truncation import Truncation
from .hookspecs import Batch, SequenceShards


class StrictScorer:
    """Scores with the strict sampler's log-softmax and truncation. `hookspecs.Scorer` documents the methods."""

    def __init__(self, truncation: Truncation | None) -> None:
        self.score_logits = scorer(truncation)

    def score_batch(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Raises `SettingError` if the batch has images or videos."""
        check_text_only(dict(batch.extras))
        return strict.score(
            model,
            batch.labels,
            batch.temperature,
            batch.limit,
            recompute=batch.recompute,
            banned=batch.banned,
            scorer=self.score_logits,
            attend=attend_across_ranks(model, batch.position_ids, batch.shards) if batch.shards else None,
            input_ids=batch.input_ids,
            attention_mask=batch.attention_mask,
            position_ids=batch.position_ids,
        )


def attend_across_ranks(model: Any, position_ids: Tensor, shards: SequenceShards) -> Attend:
    """Returns an attention function that spans the ranks. Every other strict operation is per token.

    `position_ids` is this rank's slice of the packed positions, [1, tokens]. All ranks must call it.
    """
    positions = shards.all_gather(position_ids[0])[None]
    return functools.partial(_attend, KeptAttention(model, find_sequences(positions, None, positions, None)), shards)


def _attend(
    run: KeptAttention,
    shards: SequenceShards,
    block: Attention | LatentAttention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Runs attention between two all-to-alls: from sequence shards to head shards, and back."""

    def all_tokens(x: Tensor) -> Tensor:
        # The copies of a shared head are FP32, so that its gradient is rounded to BF16 once, as on a single rank.
        x = x.float().repeat_interleave(shards.size // x.shape[1], 1) if x.shape[1] < shards.size else x
        return shards.to_heads(x)

    def own_heads(weight: Tensor) -> Tensor:
        return weight.chunk(shards.size)[shards.rank]

    if isinstance(block, LatentAttention):
        out = run(block, all_tokens(q), all_tokens(k[:, None])[:, 0], own_heads(v))
    else:
        out = run(block, all_tokens(q), all_tokens(k), all_tokens(v), None if sinks is None else own_heads(sinks))
    return shards.to_tokens(out)
