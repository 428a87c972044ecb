"""Decides at start-up whether the sampler can hold the packed model, and whether one GPU is enough for that."""

from typing import Any

from ..decoder.families.common import head_size
from ..errors import SettingError
from ..pages import stored_head_size
from .launch import Launch

_WORKSPACE = 0.1
"""The part of the sampler's memory that is left for activations and CUDA graphs."""


def cache_bytes(config: Any, tokens: int, kv_cache: str = "bf16") -> int:
    """Returns the bytes of KV cache for one request on one GPU. A sliding-window layer counts as a full one."""
    text = config.get_text_config()
    layers = text.num_hidden_layers - list(getattr(text, "layer_types", None) or ()).count("linear_attention")
    if latent := getattr(text, "kv_lora_rank", None):
        width = latent + text.qk_rope_head_dim
    else:
        size = stored_head_size(head_size(text)) if kv_cache == "int8" else head_size(text)
        width = 2 * (getattr(text, "num_key_value_heads", None) or text.num_attention_heads) * size
    return 2 * width * layers * tokens


def place_sampler(launch: Launch, weight_bytes: int, kv_cache: str) -> tuple[bool, str | None]:
    """Returns whether to set the sampler's tensor parallel size to 1, and a line that says why if the default stays.

    Raises `SettingError` if the weights do not fit into the memory of all the sampler's ranks.
    """
    memory, ranks = launch.sampler_memory, launch.sampler_ranks
    if memory is not None and weight_bytes > memory * ranks * launch.sampler_data_ranks:
        raise SettingError(
            f"the packed model takes {_gib(weight_bytes)} and the sampler may use {_gib(memory)} "
            f"of one GPU: raise its share of the memory, or its tensor parallel size of {ranks}"
        )
    if launch.sampler_ranks_chosen or ranks == 1:
        return not launch.sampler_ranks_chosen, None

    cache = cache_bytes(launch.model_config, launch.request_tokens, kv_cache)
    if memory is None:
        reason = "the driver sees no GPU. Set it to 1 if that fits"
    elif weight_bytes + cache > (usable := int(memory * (1 - _WORKSPACE))):
        reason = f"the sampler has {_gib(usable)} for them"
    elif launch.sampler_cache_memory is not None and cache > launch.sampler_cache_memory:
        reason = f"the KV cache is limited to {_gib(launch.sampler_cache_memory)}"
    else:
        return True, None
    return False, (
        f"the sampler's tensor parallel size stays {ranks}: one GPU would hold {_gib(weight_bytes)} of weights and "
        f"{_gib(cache)} of KV cache for a request of {launch.request_tokens:,} tokens, and {reason}"
    )


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
