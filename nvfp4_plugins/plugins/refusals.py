"""The features of a launch that the `nvfp4` plugin refuses, each with its reason."""

from collections.abc import Iterable

from ..errors import SettingError
from .launch import Feature, Kind

_REFUSED: dict[Kind, str] = {
    "lora": "LoRA is not supported, as the sampler would not quantize what the learner does",
    "not_bf16": "both sides must compute in BF16",
    "other_quantization": "another quantization cannot be combined with NVFP4",
    "other_expert_kernels": "other kernels would replace the NVFP4 experts",
    "other_experts": "the learner's experts would compute something other than the sampler's",
    "split_experts": "an outer scale spans a whole row, so each expert must be whole on one rank",
    "other_learner": "this way of running the learner is not supported",
    "hidden_method": "the sampler would not find our quantization method",
    "other_sampler": "this sampler is not supported",
    "other_model": "the sampler would run another model than the learner",
    "no_logprobs": "the sampler would return logits, and the correction needs its log-probabilities",
    "other_transport": "this transport does not carry packed weights",
    "sampler_parallel": "this way of splitting a sampler is not supported",
    "speculative_decoding": "speculative decoding is not supported in this form",
}


def refuse(features: Iterable[Feature]) -> None:
    """Raises `SettingError` for the first feature that cannot be combined with quantized experts."""
    for feature in features:
        if feature.kind in _REFUSED:
            raise SettingError(f"{feature.setting}: {_REFUSED[feature.kind]}; {feature.remedy}")
