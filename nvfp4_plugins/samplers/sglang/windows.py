"""Gives the layers with a sliding window SGLang's separate pool, which frees the keys that have left the window."""

from typing import Any

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from torch import Tensor

from ... import record
from ...patch_points import wraps
from ..frozen import replaced
from .runner import get_runner

_STOCK_ARCHITECTURES = {"gpt_oss": "GptOssForCausalLM"}


def attach() -> None:
    """Makes SGLang divide a strict model's layers between the pools as it does for its own. Call it once."""

    @wraps(ModelConfig, "_derive_hybrid_model")
    def derive(own: Any, model_config: Any) -> None:
        config = model_config.hf_config
        if config.architectures != [record.STRICT_ARCHITECTURE] or config.model_type not in _STOCK_ARCHITECTURES:
            return own(model_config)
        with replaced(config, "architectures", [_STOCK_ARCHITECTURES[config.model_type]]):
            own(model_config)


def release_in_sleep() -> None:
    """Lets a trainer have both pools' memory. SGLang 0.5 would keep them outside its memory saver."""

    @wraps(MHATokenToKVPool, "_create_buffers")
    def create(own: Any, pool: Any) -> None:
        pool.memory_saver_adapter = get_runner().memory_saver_adapter
        own(pool)


def window_slots() -> Tensor | None:
    """Returns the slot in the windows' pool for each slot of the main pool, or None if there is only one pool."""
    runner = get_runner()
    return runner.token_to_kv_pool.full_to_swa_index_mapping if runner.model_config.is_hybrid_swa else None
