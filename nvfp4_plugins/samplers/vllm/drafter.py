"""Our drafts as a proposer class, which vLLM loads by its path under the method `custom_class`."""

from typing import Any

from ...patch_points import wraps
from ..draft_costs import ASYNCHRONOUS, SYNCHRONOUS
from ..drafts import LARGEST_BATCH, MOST_KEYS, Drafts


class SuffixDrafter:
    """Drafts from each request's own text and from the other samples of its prompt, where that is likely to pay."""

    largest_batch, most_keys = LARGEST_BATCH, MOST_KEYS
    """A batch with more requests, or more tokens in all, gets no drafts. A subclass may set other limits."""

    def __init__(self, config: Any) -> None:
        depth, rows = config.speculative_config.num_speculative_tokens, config.scheduler_config.max_num_seqs
        self._late = config.scheduler_config.async_scheduling
        costs = ASYNCHRONOUS if self._late else SYNCHRONOUS
        self.drafts = Drafts(depth, rows, self.largest_batch, self.most_keys, costs=costs)
        self._runner: Any = None

    def follow(self, runner: Any) -> None:
        """Takes the requests from this model runner, as vLLM tells a proposer neither their ids nor their prompts."""
        self._runner = runner

        @wraps(runner, "execute_model")
        def execute(own: Any, scheduler_output: Any, *arguments: Any, **options: Any) -> Any:
            for request in scheduler_output.finished_req_ids:
                self.drafts.finish(request)
            return own(scheduler_output, *arguments, **options)

    def propose(self, sampled: list[list[int]], *arguments: Any, **options: Any) -> list[list[int]] | None:
        """Returns a draft for each request of the batch. One that has sampled nothing is still in its prefill.

        Under asynchronous scheduling no token is known yet, so it returns None, and `LateDrafts` drafts later.
        """
        if self._late:
            return None
        names = [name for name, tokens in zip(self._runner.input_batch.req_ids, sampled, strict=True) if tokens]
        for name in names:
            if name not in self.drafts:
                request = self._runner.requests[name]
                self.drafts.start(name, request.prompt_token_ids or (), request.output_token_ids)
        drafts = iter(self.drafts.propose(names))
        return [next(drafts) if tokens else [] for tokens in sampled]

    def load_model(self, model: Any) -> None:
        """Does nothing, as there is no draft model. vLLM's runner for CPUs calls it all the same."""
