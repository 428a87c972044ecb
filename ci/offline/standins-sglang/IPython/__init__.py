"""SGLang imports names from this package that our runs never call."""

from nvfp4_plugins.standins.hollow import hollow

__getattr__ = hollow(__name__)
