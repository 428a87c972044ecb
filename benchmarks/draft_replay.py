"""Gives a model with random weights the acceptance that `draft_acceptance.py` measured on real text.

Our drafter indexes, looks up and chooses as usual, but among the trace's chances. A draft that was right in the trace
is an even id and a wrong one is odd, and the verification's logits are changed so that the draw agrees.
"""

import json
import random

import torch
from results import FOLDER

from nvfp4_plugins.patch_points import wraps
from nvfp4_plugins.samplers.drafts import Drafts
from nvfp4_plugins.samplers.vllm.drafter import SuffixDrafter

INDEXED_PROMPT = 256
"""A long prompt stands for a response so far, which earlier steps would have indexed."""


class TracedDrafts(Drafts):
    def __init__(self, *arguments, costs, vocabulary):
        super().__init__(*arguments, costs=costs)
        traces = json.loads((FOLDER / "draft-trace.json").read_text())["results"]
        self._trace = [place for trace in traces for place in trace]
        self._vocabulary, self._random, self._offsets = vocabulary, random.Random(0), {}

    def start(self, request, prompt, response):
        super().start(request, prompt[-INDEXED_PROMPT:], response)
        self._requests[request][1].context = prompt
        self._offsets[request] = self._random.randrange(len(self._trace))

    def guesses(self, request):
        place = self._offsets[request] + len(self._requests[request][1].tokens)
        right, chances = self._trace[place % len(self._trace)]
        for number, chance in enumerate(chances):
            next(super().guesses(request), None)  # for its CPU time
            yield 2 * self._random.randrange(self._vocabulary // 2) + (number >= right), chance


class ReplayDrafter(SuffixDrafter):
    def __init__(self, config):
        from nvfp4_plugins.samplers.vllm import speculation

        super().__init__(config)
        limits = self.drafts.depth, self.drafts.most_rows, self.largest_batch, self.most_keys
        self.drafts = TracedDrafts(*limits, costs=self.drafts.costs, vocabulary=config.model_config.get_vocab_size())

        ids = torch.arange(config.model_config.get_vocab_size(), device=config.device_config.device)
        forced = torch.where(ids % 2 == 0, 1e4, -1e4)

        @wraps(speculation, "_processed")
        def force(own, verifier, drafts, *rest):
            tokens = drafts.draft_token_ids
            return own(verifier, drafts, *rest).index_put_((drafts.target_logits_indices, tokens), forced[tokens])
