"""Verifies drafts in vLLM's V1 runner with the strict sampler's own draw.

A token is drawn at every position, as without speculation, and a request keeps its tokens up to the first that differs
from the draft. For a deterministic draft this equals rejection sampling, and no probability has to be adjusted.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors, SamplerOutput

from ...ops.draw import draw
from ...ops.strict import log_softmax
from ...ops.truncation import truncate

_REJECTED = -1


def _has_processors(batch: Any) -> bool:
    """Returns whether vLLM may change any logit before the temperature. The processor of `min_tokens` always exists."""
    budgets = batch.thinking_budget_state_holder
    return bool(
        not batch.no_penalties
        or batch.bad_words_token_ids
        or batch.allowed_token_ids_mask is not None
        or (budgets is not None and budgets.has_tracked_requests())
        or any(getattr(processor, "min_toks", True) for processor in batch.logitsprocs.non_argmax_invariant)
    )


def _processed(verifier: Any, drafts: Any, logits: Tensor, batch: Any, owners: Tensor) -> Tensor:
    """Returns FP32 logits after the penalties, temperature and truncation. vLLM refuses min-p with speculation."""
    sampler, targets, bonuses = verifier.sampler, drafts.target_logits_indices, drafts.bonus_logits_indices
    logits = logits.to(torch.float32, copy=True)
    if _has_processors(batch):
        logits[targets] = verifier.apply_logits_processors(logits[targets], batch, drafts)
        logits[bonuses] = sampler.apply_logits_processors(logits[bonuses], batch, True)
    if batch.all_greedy:
        return logits
    logits = sampler.apply_temperature(logits, batch.temperature[owners], batch.all_random)
    return truncate(logits, *(None if value is None else value[owners] for value in (batch.top_k, batch.top_p)))


def _draw(logits: Tensor, batch: Any, owners: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    uniforms = torch.rand(len(logits), dtype=torch.float64, device=logits.device)
    if batch.generators:
        parts = uniforms.split(counts.tolist())
        for request, generator in batch.generators.items():
            parts[request].uniform_(generator=generator)
    tokens, logprobs, ranks = draw(logits, uniforms)
    if not batch.all_random:
        best = logits.argmax(-1).int()
        tokens = best if batch.all_greedy else torch.where(batch.temperature[owners] == 0, best, tokens)
    return tokens, logprobs, ranks


@functools.lru_cache(64)
def _layout(drafted: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each request's number of rows, each row's request, and each request's rows as [requests, most rows]."""
    counts = torch.tensor(drafted) + 1
    rows = ((counts.cumsum(0) - counts)[:, None] + torch.arange(max(drafted) + 1)).clamp_(max=int(counts.sum()) - 1)
    return counts, torch.repeat_interleave(counts).to(device, non_blocking=True), rows.to(device, non_blocking=True)


def _verify(verifier: Any, drafts: Any, draft_probs: None, raw: Tensor, batch: Any) -> SamplerOutput:
    """Replaces `RejectionSampler.forward`. `raw` has a row of logits per drafted token, and one more per request."""
    counts, owners, rows = _layout(tuple(drafts.num_draft_tokens), raw.device)
    logits = _processed(verifier, drafts, raw, batch, owners)
    tokens, logprobs, ranks = _draw(logits, batch, owners, counts)

    # Where all drafts have one length, nothing has to be gathered, which saves the CPU a dozen launches.
    if even := rows.numel() == len(raw):
        kept, drafted = tokens.view_as(rows).clone(), drafts.draft_token_ids.view(len(rows), -1)
    else:
        drafted = torch.full_like(tokens, _REJECTED)  # a request's last row has no draft, so it ends the request's run
        drafted[drafts.target_logits_indices] = drafts.draft_token_ids.to(tokens.dtype)
        kept, drafted = tokens[rows], drafted[rows[:, :-1]]
    kept[:, 1:].masked_fill_((kept[:, :-1] != drafted).cumsum(1) > 0, _REJECTED)
    if batch.max_num_logprobs is None:
        return SamplerOutput(kept, None)

    mode = verifier.sampler.logprobs_mode
    if mode == "processed_logprobs" and batch.all_random and batch.max_num_logprobs == 0:
        found = LogprobsTensors(tokens[:, None], logprobs[:, None], ranks)
    else:
        scores = logits if mode.startswith("processed") else raw.float()
        scores = scores if mode.endswith("logits") else log_softmax(scores)
        found = verifier.sampler.gather_logprobs(scores, batch.max_num_logprobs, tokens.long())
    return SamplerOutput(kept, LogprobsTensors(*(column if even else column[rows.flatten()] for column in found[:3])))


def verify_by_drawing(verifier: Any) -> None:
    """Makes this `RejectionSampler` verify drafts by drawing a token at every position."""
    verifier.forward = functools.partial(_verify, verifier)
