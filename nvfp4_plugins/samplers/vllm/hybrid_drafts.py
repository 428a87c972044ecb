"""Speculation in a model with delta nets, which takes a rejected draft back within the sequence's one page.

vLLM keeps a state for each drafted token, and chooses among them afterwards. We shorten each draft instead, so that it
finishes no chunk. It then crosses no cache block either, and vLLM can treat the states as it does without speculation.
"""

from collections.abc import Iterable
from typing import Any

from ...ops.delta_net import draft_room
from ...patch_points import wraps


def end_within_chunks(requests: Iterable[Any]) -> None:
    """Shortens the drafts of the scheduler's running requests."""
    # Under asynchronous scheduling the count includes the draft in flight. Rejecting that only leaves more room.
    for request in requests:
        request.spec_token_ids = request.spec_token_ids[: draft_room(request.num_computed_tokens)]


def keep_states_in_place(runner: Any) -> None:
    """Stops the model runner from looking for a state by the number of accepted tokens."""
    runner._update_states_after_model_execute = lambda *arguments: None

    @wraps(runner, "_get_mamba_bufs")
    def buffers(own: Any) -> Any:
        found = own()
        found.postprocess_align = None
        return found
