"""Describes a family's multi-token prediction (MTP) layer, which only drafts tokens. transformers leaves it out."""

import dataclasses
from typing import Any, NamedTuple

from ..models.layout import layer_count, transformers_config
from .blocks import Block, DeltaNet, Layer, Linear, Moe, Norm
from .families import describe


class _Names(NamedTuple):
    """Where a checkpoint keeps each child of an `Mtp`. The braces stand for the number of decoder layers."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    layer: str
    norm: str


_LAST = "model.layers.{}"
_AFTER_THE_LAYERS = _Names(f"{_LAST}.enorm", f"{_LAST}.hnorm", f"{_LAST}.eh_proj", _LAST, f"{_LAST}.shared_head.norm")
_APART = _Names("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm")
_FAMILIES = {
    **dict.fromkeys(("glm4_moe", "deepseek_v3", "glm4_moe_lite"), _AFTER_THE_LAYERS),
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe"), _APART),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Mtp(Block):
    """Maps a token's last hidden state and the next token's embedding to a hidden state for the token after that.

    It has no embedding or head of its own. Its children are named as their fields.
    """

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Linear
    """Reads the normed embedding followed by the normed hidden state."""
    layer: Layer
    norm: Norm
    stored: _Names

    @property
    def stored_index(self) -> int:
        """The layer number in the checkpoint's names."""
        return int(self.stored.layer.rpartition(".")[2])

    def stored_name(self, name: str) -> str:
        """Returns the checkpoint's name for a dotted name below this block."""
        child, dot, rest = name.partition(".")
        return getattr(self.stored, child) + dot + rest


def obstacle(config: Any, own_checkpoint: bool = True) -> str | None:
    """Returns why a model cannot draft with an MTP layer, or None. Another checkpoint may supply the layer."""
    family = transformers_config(config).model_type
    if family not in _FAMILIES:
        return f"{family} is not one of {', '.join(_FAMILIES)}"
    # Qwen3-Next's config does not count the layer.
    if own_checkpoint and _FAMILIES[family] is _AFTER_THE_LAYERS and not getattr(config, "num_nextn_predict_layers", 0):
        return "the model's config has no num_nextn_predict_layers"
    return None


def describe_mtp(config: Any) -> Mtp:
    """Returns the first MTP layer, the only one that vLLM runs. `obstacle` must have accepted the config."""
    config = transformers_config(config)
    body, index = describe(config).body, layer_count(config)
    # In every family it has the form of a decoder layer with attention and experts.
    like = next(one for one in body.layers if isinstance(one.mlp, Moe) and not isinstance(one.attention, DeltaNet))
    layer = dataclasses.replace(like, name="layer", attention=dataclasses.replace(like.attention, layer=index))
    first, second, last = (dataclasses.replace(body.norm, name=name) for name in _Names._fields if "norm" in name)
    projection = Linear("projection", 2 * body.norm.width, body.norm.width, None)
    stored = _Names(*(name.format(index) for name in _FAMILIES[config.model_type]))
    return Mtp("", first, second, projection, layer, last, stored)
