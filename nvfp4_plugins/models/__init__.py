"""Conversion of transformers models: which layers, and how they run."""

from .. import versions

versions.TORCH.require()
versions.TRANSFORMERS.require()
