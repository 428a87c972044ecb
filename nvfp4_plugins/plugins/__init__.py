"""The plugin layer: the hooks that each framework's adapter calls, and `nvfp4`, an ordinary plugin on them."""

from .hookspecs import Batch, Correction, Exporter, Receiver, Rollout, Scorer, Step, hookimpl
from .launch import Feature, Launch

__all__ = ["Batch", "Correction", "Exporter", "Feature", "Launch", "Receiver", "Rollout", "Scorer", "Step", "hookimpl"]
