"""The SGLang adapter. SGLang calls this entry point in every process."""

import functools
import os
from typing import Any

from .. import CPU_SWITCH


@functools.cache
def register() -> None:
    """Registers our quantization method. An engine that does not ask for it runs as before.

    SGLang only logs a plugin's error and carries on, so ours is raised again if the method is asked for.
    """
    from ...patch_points import require_patch_points
    from . import patch_points

    try:
        if os.environ.get(CPU_SWITCH) == "1":
            from ...standins import sglang_on_cpu  # noqa: F401
        require_patch_points("sglang", patch_points.RELEASES, patch_points.every())
        from . import config

        config.register()
    except Exception as error:
        _refuse_the_method(error)


def _refuse_the_method(cause: Exception) -> None:
    from sglang.srt.configs.model_config import ModelConfig

    from ... import record
    from ...errors import SettingError
    from ...patch_points import wraps

    @wraps(ModelConfig, "_verify_quantization")
    def refuse(verify: Any, config: Any) -> None:
        if config.quantization == record.METHOD:
            raise SettingError(f"{record.METHOD} could not attach to SGLang: {cause}") from cause
        verify(config)
