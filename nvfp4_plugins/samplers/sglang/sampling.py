"""Sampling under strict alignment: SGLang draws the tokens, and the truncation and log-probabilities are ours."""

import copy
from typing import Any

import torch
from sglang.srt.layers import sampler as sampler_module
from torch import Tensor

from ...ops.strict import log_softmax
from ...ops.truncation import truncate

_SETTINGS = ("top_k", "top_p", "min_p")


def _in_use(sampling: Any) -> list[bool]:
    """Returns whether any request needs each of `_SETTINGS`. SGLang 1.0 keeps these flags in `facts`."""
    if facts := getattr(sampling, "facts", None):
        return [not facts.all_greedy and getattr(facts, f"need_{name}") for name in _SETTINGS]
    return [not sampling.is_all_greedy and getattr(sampling, f"need_{name}_sampling") for name in _SETTINGS]


def _untruncated(sampling: Any) -> Any:
    sampling = copy.copy(sampling)
    if facts := getattr(sampling, "facts", None):
        fields = {name: getattr(facts, name) for name in facts.__struct_fields__}
        sampling.facts = type(facts)(**fields | {f"need_{name}": False for name in _SETTINGS})
    else:
        vars(sampling).update({f"need_{name}_sampling": False for name in _SETTINGS})
    return sampling


def sample_strictly(
    forward: Any, sampler: Any, output: Any, sampling: Any, wanted: bool, *rest: Any, **more: Any
) -> Tensor:
    """Wraps `Sampler.forward`. Returns the tokens, [requests], and puts strict log-probabilities into `output`.

    The log-softmax is computed first, because SGLang's forward overwrites the logits.
    """
    logits, unscaled = output.next_token_logits, sampler_module.SGLANG_RETURN_ORIGINAL_LOGPROB
    in_use = _in_use(sampling)
    if unscaled or not any(in_use):
        logprobs = log_softmax(logits if unscaled else logits / sampling.temperatures) if wanted else None
        tokens = forward(sampler, output, sampling, wanted, *rest, **more)
    else:
        # SGLang marks a greedy request by top_k=1. Its log-probabilities are the whole distribution's, in any batch.
        greedy, best = sampling.top_ks == 1, logits.argmax(-1)
        values = sampling.top_ks.masked_fill(greedy, 0), sampling.top_ps.masked_fill(greedy, 1)
        settings = zip((*values, sampling.min_ps.masked_fill(greedy, 0)), in_use)
        kept = truncate(logits / sampling.temperatures, *(value if used else None for value, used in settings))
        logprobs = log_softmax(kept) if wanted else None
        logits.masked_fill_(kept.isneginf(), -torch.inf)
        drawn = forward(sampler, output, _untruncated(sampling), wanted, *rest, **more)
        tokens = torch.where(greedy, best.to(drawn.dtype), drawn)
    if logprobs is not None:
        output.next_token_logprobs = logprobs.gather(1, tokens.long()[:, None])[:, 0]
    return tokens
