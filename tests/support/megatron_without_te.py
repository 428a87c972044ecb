"""Lets Megatron-Bridge be imported without Transformer Engine, and without its diffusion models and data loaders."""

import sys
from types import ModuleType

from nvfp4_plugins.standins.hollow import hollow

for part in ("peft.lora_layers", "models.gpt_full_te_layer_autocast_spec", "diffusion", "data"):
    module = sys.modules[f"megatron.bridge.{part}"] = ModuleType(f"megatron.bridge.{part}")
    vars(module).update(__path__=[], __getattr__=hollow(module.__name__, classes=True))
