"""The settings of an engine with data-parallel attention, in which each rank schedules requests of its own."""

from typing import Any

from vllm.config import CUDAGraphMode

from ... import record
from ...decoder.families import has_delta_nets
from ...errors import SettingError
from ...patch_points import require_patch_points
from ...spec import ExecutionSpec
from . import graphs, patch_points

_PATCH_POINTS = (
    "vllm.distributed:get_ep_group",
    "vllm.distributed:GroupCoordinator.reduce_scatter",
    "vllm.forward_context:DPMetadata",
    # `refusal` relies on the cores of all ranks stepping together in this loop.
    "vllm.v1.engine.core:DPEngineCoreProc.run_busy_loop",
)
_HARMLESS = {
    "all2all_backend": "allgather_reducescatter",
    "enable_dbo": False,
    "ubatch_size": 0,
    "enable_elastic_ep": False,
    "enable_fault_tolerance": False,
}


def configure(config: Any, spec: ExecutionSpec, alignment: str) -> str | None:
    """Checks a config with several data-parallel ranks and limits its CUDA graphs. Returns a line to log, if any.

    `alignment` says how the spec's alignment was resolved. Raises `SettingError` for what is unsupported.
    """
    parallel = config.parallel_config
    setting = f"data_parallel_size={parallel.data_parallel_size}"
    if spec.alignment != "strict":
        raise SettingError(f"{setting} needs strict alignment: set it to 1 ({alignment})")
    if not patch_points.has_v1_runner():
        raise SettingError(f"{setting} needs vLLM's V1 model runner: set it to 1, or use vLLM 0.24 or 0.29")
    require_patch_points("vllm", patch_points.RELEASES, _PATCH_POINTS)
    others = [f"{name}={value}" for name, off in _HARMLESS.items() if (value := getattr(parallel, name, off)) != off]
    if parallel.distributed_executor_backend == "external_launcher":
        others.append("distributed_executor_backend=external_launcher")
    if config.speculative_config:
        others.append("speculative_config")
    if others:
        raise SettingError(f"{others[0]} is not supported with {record.METHOD} and {setting}: remove it")
    return _limit_graphs(config, setting)


def _limit_graphs(config: Any, setting: str) -> str | None:
    compilation, scheduler = config.compilation_config, config.scheduler_config
    if config.model_config.enforce_eager or compilation.cudagraph_mode == CUDAGraphMode.NONE:
        return None
    if has_delta_nets(config.model_config.hf_config):
        # An idle rank replays a graph on the block table of its last batch, and would overwrite the states in it.
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        return f"nvfp4: CUDA graphs are off, as a model with delta nets cannot have them with {setting}"
    # vLLM pads all ranks to the largest batch, and a rank that only decodes has no graph above `max_num_seqs`.
    largest = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens)
    chosen = max([*(compilation.cudagraph_capture_sizes or ()), compilation.max_cudagraph_capture_size or 0])
    if chosen > largest:
        raise SettingError(f"with {setting}, no CUDA graph can have {chosen} tokens: capture at most {largest}")
    if not chosen:
        compilation.cudagraph_capture_sizes = graphs.capture_sizes(scheduler.max_num_seqs, largest)
    return None


def capacity(config: Any, tokens_by_rank: list[int]) -> int | None:
    """Returns the `Exchange.capacity` for a step. It is set if the step has the shapes of one of the CUDA graphs.

    All ranks see the same counts, so they agree, and the run that warms a graph up takes the same path as its capture.
    """
    compilation, tokens = config.compilation_config, tokens_by_rank[0]
    captured = compilation.cudagraph_mode != CUDAGraphMode.NONE and tokens in compilation.cudagraph_capture_sizes
    return tokens if captured and set(tokens_by_rank) == {tokens} else None
