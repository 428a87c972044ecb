"""The settings of a server with data-parallel attention, in which groups of ranks schedule requests of their own."""

from typing import Any

from ... import log, record
from ...errors import SettingError
from ...patch_points import require_patch_points
from ...patching import installed_release
from ...spec import ExecutionSpec

_RELEASE = "0.5.12"
_PATCH_POINTS = (
    "sglang.srt.layers.dp_attention:get_attention_tp_group",
    "sglang.srt.managers.scheduler:Scheduler._split_work_and_control_reqs",
    # Wrapped, so that all ranks finish a weight update together.
    "sglang.srt.managers.scheduler:Scheduler.process_input_requests",
)
_UNSUPPORTED = (
    "enable_dp_attention_local_control_broadcast",
    "enable_dp_lm_head",
    "enable_two_batch_overlap",
    "enable_mixed_chunk",
    "speculative_algorithm",
)


def groups(arguments: Any) -> int:
    """Returns the number of groups that attend to different tokens. It is 1 without data-parallel attention."""
    return arguments.dp_size if getattr(arguments, "enable_dp_attention", False) else 1


def configure(arguments: Any, spec: ExecutionSpec, alignment: str) -> None:
    """Checks the arguments of a server with several groups, and switches its CUDA graphs off.

    `alignment` says how the spec's alignment was resolved. Raises `SettingError` for what is unsupported.
    """
    if spec.alignment != "strict":
        raise SettingError(f"enable_dp_attention needs strict alignment: remove it and dp_size ({alignment})")
    if not (installed_release("sglang") or "").startswith(_RELEASE):
        raise SettingError(f"enable_dp_attention needs SGLang {_RELEASE} with {record.METHOD}: remove it, or use vLLM")
    require_patch_points("sglang", [_RELEASE], _PATCH_POINTS)
    for name in _UNSUPPORTED:
        if getattr(arguments, name):
            raise SettingError(f"{name} is not supported with {record.METHOD} and enable_dp_attention: remove it")
    arguments.disable_cuda_graph = True
    log.warn("CUDA graphs are off, as with enable_dp_attention the ranks exchange a varying number of rows")
