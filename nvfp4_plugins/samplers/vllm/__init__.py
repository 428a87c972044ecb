"""The vLLM adapter. vLLM calls these two entry points in every process."""

import os

from .. import CPU_SWITCH


def register() -> None:
    """Registers our quantization method. An engine that does not ask for it runs as before."""
    from ...patch_points import missing_patch_points
    from .patch_points import REGISTRATION

    # On a release without these, vLLM itself refuses the method as unknown, and `nvfp4 doctor` says why.
    if not missing_patch_points(REGISTRATION):
        from . import config

        config.register()


def cpu_platform() -> str | None:
    """Returns the path of our CPU platform class if `CPU_SWITCH` is set, and otherwise None."""
    return "nvfp4_plugins.standins.vllm_platform.Platform" if os.environ.get(CPU_SWITCH) == "1" else None
