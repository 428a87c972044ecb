"""The bytes of a strict engine's cache at released widths, against those that vLLM gives its own model."""

import math

import pytest
from engines import engine
from learning import learner
from tiny import GLM_47_FLASH_WIDTHS, GPT_OSS_20B_WIDTHS, QWEN35_35B_WIDTHS

from nvfp4_plugins import ExecutionSpec


def of_the_cache(widths):
    return {key: size for key, size in widths.items() if "head" in key or key in ("kv_lora_rank", "sliding_window")}


WIDTHS = {
    "qwen3_5_moe": of_the_cache(QWEN35_35B_WIDTHS) | {"mamba_ssm_dtype": "float32"},
    "glm4_moe_lite": of_the_cache(GLM_47_FLASH_WIDTHS),
    "gpt_oss": of_the_cache(GPT_OSS_20B_WIDTHS),
}


def stock_bytes(folder):
    """Of one layer: a token's cache, and a sequence's state if the model has delta nets."""
    from vllm import EngineArgs
    from vllm.model_executor.model_loader import get_model_cls

    config = EngineArgs(str(folder), skip_tokenizer_init=True, max_model_len=512).create_engine_config()
    model = config.model_config
    values = model.get_num_kv_heads(config.parallel_config) * model.get_head_size()
    token = values * model.dtype.itemsize * (1 if model.is_deepseek_mla else 2)
    if not model.is_hybrid:
        return token, None
    own = get_model_cls(model)
    parts = zip(own.get_mamba_state_shape_from_config(config), own.get_mamba_state_dtype_from_config(config))
    return token, sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)


@pytest.mark.extended
@pytest.mark.parametrize("family", WIDTHS)
def test_a_token_takes_stocks_bytes_and_a_state_at_most_twice_as_many(tmp_path, family):
    from vllm.v1.kv_cache_interface import MambaSpec

    learner(tmp_path, ExecutionSpec(alignment="strict"), family, **WIDTHS[family]).bfloat16().save_pretrained(tmp_path)
    token, state = stock_bytes(tmp_path)
    with engine(tmp_path, enable_prefix_caching=False, max_num_seqs=4) as llm:
        groups = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
    pages = [group.kv_cache_spec for group in groups]
    assert {page.page_size_bytes / page.block_size for page in pages if not isinstance(page, MambaSpec)} == {token}
    states = [page.page_size_bytes / state for page in pages if isinstance(page, MambaSpec)]
    assert [1 < ratio <= 2 for ratio in states] == ([True] if state else [])
