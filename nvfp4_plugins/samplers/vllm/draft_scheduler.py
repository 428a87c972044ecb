"""Chooses how vLLM schedules steps with drafts, and limits the drafts that its scheduler gives each request."""

import contextlib
from collections.abc import Iterator
from importlib import import_module
from typing import Any, Literal

from vllm.utils.import_utils import resolve_obj_by_qualname

from ...errors import SettingError
from ...patch_points import wraps
from .drafter import SuffixDrafter

_MOST_ROWS = 128
"""Drafts are shortened so that a step has no more rows. Even an idle row takes part in the dense matmuls."""


def can_draft_late(config: Any) -> bool:
    """Returns whether the config has our drafter, and a model with which that can be scheduled asynchronously."""
    speculation, model = config.speculative_config, config.model_config
    if not speculation or speculation.method != "custom_class" or model.enable_prompt_embeds:
        return False
    # Delta nets would run their prefill kernels in every step. With windows, vLLM 0.24 frees pages as if the draft in
    # flight had been accepted.
    if set(getattr(model.hf_text_config, "layer_types", None) or ()) - {"full_attention"} or model.get_sliding_window():
        return False
    drafter = resolve_obj_by_qualname(speculation.model)
    return isinstance(drafter, type) and issubclass(drafter, SuffixDrafter)


@contextlib.contextmanager
def allowing_async_scheduling() -> Iterator[None]:
    """Adds `custom_class` to the methods with which `VllmConfig` keeps asynchronous scheduling on."""
    module: Any = import_module("vllm.config.vllm")
    own, module.NgramGPUTypes = module.NgramGPUTypes, Literal[module.NgramGPUTypes, "custom_class"]
    try:
        yield
    finally:
        module.NgramGPUTypes = own


def use_our_scheduler(config: Any, reason: str) -> None:
    """Sets `scheduler_cls`. Raises `SettingError`, which names the `reason` for ours, if the user has set another."""
    ours = f"{__name__}.{make_scheduler.__name__}"
    if (chosen := config.scheduler_config.scheduler_cls) not in (None, ours):
        raise SettingError(f"scheduler_cls={chosen} is not supported with {reason}: remove it")
    config.scheduler_config.scheduler_cls = ours


def make_scheduler(*, vllm_config: Any, **settings: Any) -> Any:
    """Returns vLLM's own scheduler, with shorter drafts. vLLM calls this as its `scheduler_cls`."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler, Scheduler

    from .hybrid_drafts import end_within_chunks

    limits = vllm_config.scheduler_config
    scheduler = (AsyncScheduler if limits.async_scheduling else Scheduler)(vllm_config=vllm_config, **settings)
    # Without a table of draft lengths, vLLM 0.29 pads a new request that has one token left with a whole draft.
    if scheduler.dynamic_sd_lookup is None:
        scheduler.dynamic_sd_lookup = [vllm_config.num_speculative_tokens] * (limits.max_num_seqs + 1)
    hybrid = vllm_config.model_config.is_hybrid
    drafter = None if hybrid else resolve_obj_by_qualname(vllm_config.speculative_config.model)

    @wraps(scheduler, "schedule")
    def schedule(own: Any, *arguments: Any, **options: Any) -> Any:
        if hybrid:
            end_within_chunks(scheduler.running)
        elif limits.async_scheduling and scheduler.running:
            _reserve_rows(scheduler, drafter)
        return own(*arguments, **options)

    return scheduler


def _reserve_rows(scheduler: Any, drafter: Any) -> None:
    running, rows = scheduler.running, min(_MOST_ROWS, scheduler.max_num_running_reqs)
    # Beside a prefill, a request with reserved rows would run in the prefill kernel, which does not split its keys.
    prefills = scheduler.waiting or any(request.is_prefill_chunk for request in running)
    too_large = len(running) > drafter.largest_batch or sum(one.num_tokens for one in running) > drafter.most_keys
    depth = 0 if prefills or too_large else max(0, rows // len(running) - 1)
    for request in running:
        # vLLM would need the draft in advance for a grammar, and counts the rows in flight towards `min_tokens`.
        waits = depth and (
            request.use_structured_output or request.num_output_tokens < request.sampling_params.min_tokens
        )
        request.spec_token_ids = request.spec_token_ids[: 0 if waits else depth]
