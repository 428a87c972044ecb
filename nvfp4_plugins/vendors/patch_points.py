"""The oldest supported releases of Transformer Engine and FlashInfer, and the attributes that we use in each."""

from typing import NamedTuple


class Library(NamedTuple):
    """A vendor library. `patch_points` are the patch points that it must have, as `module:attribute`."""

    name: str
    distribution: str
    oldest: str
    patch_points: tuple[str, ...]


# Release 2.17 added four-over-six.
TRANSFORMER_ENGINE = Library(
    "Transformer Engine",
    "transformer-engine",
    "2.17",
    (
        "transformer_engine.common.recipe:NVFP4BlockScaling.row_scaled_activation",
        "transformer_engine.pytorch:GroupedLinear",
        "transformer_engine.pytorch:autocast",
        "transformer_engine.pytorch.quantization:RecipeState.create",
    ),
)
# Before 0.6.13 its 4over6 rounds in another order than Transformer Engine's.
FLASHINFER = Library(
    "FlashInfer",
    "flashinfer-python",
    "0.6.13",
    (
        "flashinfer:SfLayout.layout_linear",
        "flashinfer:nvfp4_quantize",
        "flashinfer.fused_moe:trtllm_fp4_block_scale_routed_moe",
    ),
)
