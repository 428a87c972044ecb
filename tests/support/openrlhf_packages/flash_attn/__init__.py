"""Stands in for FlashAttention. Every OpenRLHF process imports it, so it also loads the other stand-ins."""

import openrlhf_unbuilt  # noqa: F401

from nvfp4_plugins.standins.hollow import hollow

__getattr__ = hollow(__name__, absent={"cross_entropy"})  # OpenRLHF has a fallback for this module
