"""The plugin layer: the hooks that each framework's adapter calls, and `nvfp4`, an ordinary plugin on them."""

from .hookspecs import Correction, Exporter, Rollout, Step, hookimpl
from .launch import Feature, Launch

__all__ = ["Correction", "Exporter", "Feature", "Launch", "Rollout", "Step", "hookimpl"]
