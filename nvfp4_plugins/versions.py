"""The oldest releases of other libraries that we work with.

pyproject.toml sets no bounds, because pip would meet them by upgrading a library that verl, vLLM or SGLang pins.
Each minimum is checked instead where its library is first needed, so a launch without the plugin is never affected.
"""

from typing import NamedTuple

from packaging.version import Version

from .errors import SettingError
from .patching import installed_release

SEE_COMMANDS = "docs/install.md has a tested command for each trainer and engine"


def comparable_release(package: str) -> Version | None:
    """The installed release. A build such as 2.11.0a0, which NVIDIA's images have, counts as 2.11.0."""
    found = installed_release(package)
    return None if found is None else Version(Version(found).base_version)


class Minimum(NamedTuple):
    """The oldest supported release of a package, and the feature that needs it."""

    package: str
    release: str
    needed_by: str = "nvfp4-plugins"

    def problem(self) -> str | None:
        """Returns an error message if an older release is installed. A missing package gives None."""
        found = comparable_release(self.package)
        if found is None or found >= Version(self.release):
            return None
        needs = f"{self.needed_by} needs {self.package} {self.release} or later"
        return f"{needs}, and {found} is installed. {SEE_COMMANDS}"

    def require(self) -> None:
        """Raises SettingError if an older release is installed."""
        if problem := self.problem():
            raise SettingError(problem)


TORCH = Minimum("torch", "2.11")
TRITON = Minimum("triton", "3.6")
TRANSFORMERS = Minimum("transformers", "5.6")
# Older ones cannot build a model from a converted model's config, which trainers do when they save.
TRANSFORMERS_FOR_TRAINING = Minimum("transformers", "5.9", "training with --plugin nvfp4")
# Older ones can only map a file, and cannot read it in pieces.
SAFETENSORS = Minimum("safetensors", "0.8", "reading a checkpoint tensor by tensor")
# This is the oldest tested release. Only `nvfp4 dequantize` needs it, so it is an extra.
COMPRESSED_TENSORS = Minimum("compressed-tensors", "0.17", "reading an INT4 checkpoint")
