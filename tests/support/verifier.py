"""Watches the strict verifier of drafts in vLLM."""

import contextlib
from collections import Counter
from unittest import mock

import torch

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
SUFFIXES = {
    "method": "custom_class",
    "model": "nvfp4_plugins.samplers.vllm.drafter.SuffixDrafter",
    "num_speculative_tokens": 3,
}


@contextlib.contextmanager
def verification(biased=False):
    """Counts the drafted tokens and the accepted ones. The control draws again wherever it has missed the draft."""
    from nvfp4_plugins.samplers.vllm import speculation

    counts, processed, draw, output = Counter(), speculation._processed, speculation._draw, speculation.SamplerOutput
    last = []

    def note_drafts(verifier, drafts, *rest):
        last[:] = [drafts]
        counts["drafted"] += int((drafts.draft_token_ids >= 0).sum())
        return processed(verifier, drafts, *rest)

    def draw_twice(*arguments):
        tokens, *rest = draw(*arguments)
        rows, wanted = last[0].target_logits_indices, last[0].draft_token_ids
        tokens[rows] = torch.where(tokens[rows] == wanted, tokens[rows], draw(*arguments)[0][rows])
        return tokens, *rest

    def note_output(kept, logprobs):
        counts["accepted"] += int((kept[:, 1:] >= 0).sum())
        return output(kept, logprobs)

    changes = {"_processed": note_drafts, "_draw": draw_twice if biased else draw, "SamplerOutput": note_output}
    with mock.patch.multiple(speculation, **changes):
        yield counts
