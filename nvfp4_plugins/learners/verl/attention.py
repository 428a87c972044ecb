"""Lets verl's FSDP engine load a model without flash-attn, if a plugin's scorer answers for its attention.

verl asks transformers for FlashAttention 2, and transformers refuses to load a model if that is not installed.
verl's other uses of flash-attn, such as unpadding, are optional.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...errors import SettingError


@contextlib.contextmanager
def attention_for_loading(hf_config: Any, has_scorer: bool, role: str) -> Iterator[None]:
    """A context around verl's loading of the model, which selects a built-in attention if a plugin will score it.

    Any other model keeps the attention that was asked for: with SDPA, verl's Ulysses would attend within each rank's
    tokens only, and packed sequences would take a mask of quadratic size.
    """
    if has_scorer:
        # Unlike an entry in override_config, this is not saved with the checkpoints. gpt-oss has no SDPA.
        hf_config._attn_implementation = "eager" if hf_config.model_type == "gpt_oss" else "sdpa"
    try:
        yield
    except ImportError as error:
        if "flash" not in str(error).lower():
            raise
        raise SettingError(
            f"the {role} model is not strict, so it runs {hf_config._attn_implementation}, which cannot be loaded: "
            "install flash-attn. Without Ulysses, +actor_rollout_ref.model.override_config.attn_implementation=sdpa "
            "also works, with more time and memory"
        ) from error
