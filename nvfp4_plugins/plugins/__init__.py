"""The plugin layer: hooks that host adapters call, and `nvfp4`, which implements them as any other plugin would."""

from .hookspecs import Correction, Exporter, Rollout, Step, hookimpl
from .launch import Feature, Launch

__all__ = ["Correction", "Exporter", "Feature", "Launch", "Rollout", "Step", "hookimpl"]
