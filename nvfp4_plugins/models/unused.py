"""Recognises the tensors that a checkpoint may hold although its model has no place for them."""

import re
from typing import Any

import torch
from torch import Tensor

from ..errors import SettingError
from .layout import layer_count, layer_index

DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
"""The config entries that count the layers for multi-token prediction, which only draft tokens."""
FREQUENCIES = "rotary_emb.inv_freq"
"""The suffix under which old checkpoints store RoPE's frequencies. Models compute them from the config."""


class Unused:
    """Tells which checkpoint tensors are not part of a model's policy. It keeps no reference to the model."""

    def __init__(self, model: Any) -> None:
        text, layers = model.config.get_text_config(), layer_count(model.config)
        drafts = max((count for key in DRAFT_LAYERS if type(count := getattr(text, key, None)) is int), default=0)
        self.draft_layers = range(layers, layers + drafts)
        # The architecture lists the modules that it does not run, such as a text model's vision tower.
        self._patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), *[r"(^|\.)mtp\."] * bool(drafts)]
        self._ropes = [
            (type(module), module.config)
            for name, module in model.named_modules()
            if name.endswith("rotary_emb") and hasattr(module, "config")
        ]

    def is_outside(self, name: str) -> bool:
        """Whether the tensor belongs to a module that the policy does not run."""
        if re.match(r"(model\.|language_model\.)*layers\.\d+\.", name):
            # transformers' own list names fixed layer numbers, whatever the config says, so it is not used here.
            return layer_index(name) in self.draft_layers
        return any(re.search(pattern, name) for pattern in self._patterns)

    def check_frequencies(self, name: str, stored: Tensor) -> None:
        """Raises SettingError unless the stored frequencies match the config's, with or without its RoPE scaling."""
        for kind, config in self._ropes:
            with torch.device("cpu"):
                candidates = kind(config).inv_freq, kind.compute_default_rope_parameters(config)[0]
            for computed in candidates:
                # The tolerances are those of a copy in BF16 or FP16.
                if stored.shape == computed.shape and torch.allclose(stored.cpu().float(), computed, 2**-7, 2**-24):
                    return
        raise SettingError(f"{name} differs from the RoPE settings of config.json: correct those, or remove the tensor")
