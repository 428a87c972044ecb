"""Speculation in a model with delta nets, which takes a rejected draft back within the sequence's one page.

vLLM keeps a state for each drafted token, and chooses among them afterwards. We shorten each draft instead, so that it
finishes no chunk. It then crosses no cache block either, and vLLM can treat the states as it does without speculation.
"""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from ...ops.delta_net import draft_room
from ...patch_points import wraps


def make_scheduler(*, vllm_config: Any, **settings: Any) -> Scheduler:
    """Returns vLLM's scheduler, with drafts that end within a chunk. vLLM calls this as its `scheduler_cls`."""
    limits = vllm_config.scheduler_config
    scheduler = (AsyncScheduler if limits.async_scheduling else Scheduler)(vllm_config=vllm_config, **settings)
    # Without a table of draft lengths, vLLM 0.29 pads a new request that has one token left with a whole draft.
    if scheduler.dynamic_sd_lookup is None:
        scheduler.dynamic_sd_lookup = [vllm_config.num_speculative_tokens] * (limits.max_num_seqs + 1)

    @wraps(scheduler, "schedule")
    def schedule(own: Any, *arguments: Any, **options: Any) -> Any:
        # Under asynchronous scheduling the count includes the draft in flight. Rejecting that only leaves more room.
        for request in scheduler.running:
            request.spec_token_ids = request.spec_token_ids[: draft_room(request.num_computed_tokens)]
        return own(*arguments, **options)

    return scheduler


def keep_states_in_place(runner: Any) -> None:
    """Stops the model runner from looking for a state by the number of accepted tokens."""
    runner._update_states_after_model_execute = lambda *arguments: None

    @wraps(runner, "_get_mamba_bufs")
    def buffers(own: Any) -> Any:
        found = own()
        found.postprocess_align = None
        return found
