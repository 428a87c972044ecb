"""The size of a vLLM engine's cache, from the engine's own description of each layer's pages."""

import math

from nvfp4_plugins.patch_points import wraps

ROOM = 192
"""The tokens that a sequence may gain while it is timed."""
_CHUNK, _SPARE = 16384, 4096


def _is_state(spec):
    from vllm.v1.kv_cache_interface import MambaSpec

    return isinstance(spec, MambaSpec)


def _pages(spec, batch, context):
    if _is_state(spec):
        return batch + 4
    spare = _SPARE
    if window := getattr(spec, "sliding_window", None):  # a chunk of prefill holds its pages until the next steps
        context, spare = min(context, window + spec.block_size), 3 * _CHUNK
    return batch * math.ceil((context + ROOM) / spec.block_size) + math.ceil(spare / spec.block_size)


def fit_to(cases):
    """Makes the next engine allocate what the largest of these (batch, context) needs."""
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    @wraps(UniProcExecutor, "determine_available_memory")
    def measure(own, executor):
        own(executor)
        specs = executor.get_kv_cache_specs()[0].values()
        return [max(sum(spec.page_size_bytes * _pages(spec, *case) for spec in specs) for case in cases)]


def facts(cache_config):
    """In bytes, with vLLM's padding. A layer with a window holds that many tokens only."""
    result = {}
    for group in cache_config.kv_cache_groups:
        spec, size = group.kv_cache_spec, len(group.layer_names) * group.kv_cache_spec.page_size_bytes
        if _is_state(spec):
            name = "state bytes a sequence"
        else:
            name = "cache bytes a token" + (" in the window" if getattr(spec, "sliding_window", None) else "")
            size /= spec.block_size
        result[name] = result.get(name, 0) + size
    return result
