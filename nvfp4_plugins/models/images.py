"""Keeps images and videos out of a strict model, which runs text only."""

from typing import Any

from torch import Tensor

from ..errors import SettingError

_IMAGES = ("pixel_values", "pixel_values_videos", "mm_encoder_outputs")
ABOUT_IMAGES = (*_IMAGES, "image_grid_thw", "video_grid_thw", "mm_token_type_ids")


def text_positions(position_ids: Tensor) -> Tensor:
    """Reduces multimodal RoPE's position ids to the text's. Raises SettingError if the last three axes differ."""
    if (position_ids[-3:] != position_ids[-1]).any():
        raise SettingError(
            "strict alignment runs text only, and these position_ids are an image's: use alignment=experts"
        )
    return position_ids[0]


def check_text_only(inputs: dict[str, Any]) -> None:
    """Raises SettingError if a model's keyword inputs hold images or videos."""
    for name in _IMAGES:
        if (value := inputs.get(name)) is not None and len(value):
            raise SettingError(f"strict alignment runs text only, and the batch has {name}: use alignment=experts")
