"""Finds a model's routed experts, and checks that their layout is supported."""

import copy
import math
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from .. import record
from ..errors import SettingError
from ..format import PackedWeight
from ..ops.experts import check_shapes
from ..spec import ExecutionSpec
from . import experts as layouts
from . import remote_code

PROJECTIONS = ("gate_up_proj", "down_proj")
WHOLE_CONFIG = "nvfp4_whole_config"
"""The key under which an engine's config keeps all original entries, when its own class drops some."""
EXPORTED = "the checkpoint is already quantized by `nvfp4 export`: give the one that it was made from"
UNTIE = "set tie_word_embeddings to false in config.json"


def layer_index(name: str) -> int | None:
    """Returns the decoder layer's index in a module's or tensor's dotted name, or None outside the layers."""
    match = re.search(r"(?:^|\.)layers\.(\d+)\.", name)
    return int(match[1]) if match else None


def layer_count(config: Any) -> int:
    """Returns the number of decoder layers, which a multimodal model keeps in its text config."""
    return config.get_text_config().num_hidden_layers


def check_unquantized(config: Any) -> None:
    """Raises SettingError if the config, or its text config, has a `quantization_config`."""
    if record.is_export(config):
        raise SettingError(EXPORTED)
    if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config())):
        raise SettingError(
            "the checkpoint is already quantized (it has a quantization_config): use its BF16 release, or make one "
            "from block FP8, MXFP4 or INT4 with `nvfp4 dequantize CHECKPOINT OUT`"
        )


def expert_modules(model: nn.Module) -> dict[int, tuple[str, Any]]:
    """Maps each MoE layer's index to the name and module of its routed experts. Raises SettingError if none exist."""
    found: dict[int, tuple[str, Any]] = {}
    for name, module in model.named_modules():
        # transformers gives these flags to every module that dispatches through its experts interface.
        if not hasattr(module, "is_transposed") or not hasattr(module, "has_gate"):
            continue
        index = layer_index(name + ".")
        if index is None or index in found:
            raise SettingError(f"{name} is not the one expert block of a decoder layer, which NVFP4 needs")
        found[index] = name, module
    if not found:
        raise SettingError(
            f"{type(model).__name__} has no layer to convert: NVFP4 needs a MoE model whose experts use transformers' "
            "experts interface (remote code does not; Granite needs transformers 5.15)"
        )
    return found


def find_experts(model: nn.Module, spec: ExecutionSpec) -> dict[int, tuple[str, Any]]:
    """Returns `expert_modules(model)`. Raises SettingError if the experts cannot run under the spec."""
    config: Any = model.config
    check_unquantized(config)
    found = expert_modules(model)
    for name, module in found.values():
        if reason := _foreign_layout(module):
            raise SettingError(f"the experts of {config.model_type} are not supported: {name} {reason}")
        check_shapes(*map(torch.Size, layouts.shapes(module)))
    if spec.quantized and not any(spec.for_layer(index, layer_count(config)).quantized for index in found):
        raise SettingError(f"bf16_last_layers={spec.bf16_last_layers} leaves no expert layer to quantize: lower it")
    return found


def _foreign_layout(module: Any) -> str | None:
    activation = type(getattr(module, "act_fn", None)).__name__
    gpt_oss = layouts.is_gpt_oss(module)
    extras = sorted(set(module.state_dict()) ^ {*PROJECTIONS, *layouts.BIASES * gpt_oss})
    reasons = {
        "has no gate projection": not module.has_gate,
        "has biases": module.has_bias,
        "stores its weights transposed": module.is_transposed,
        # transformers 5.6, which SGLang pins, lacks this flag. There, interleaving shows as a custom gate function.
        "interleaves gate and up": not getattr(module, "is_concatenated", True),
        "has a gate function of its own": module._apply_gate.__name__ != "_default_apply_gate",
        f"uses {activation}, not SiLU": activation not in ("SiLU", "SiLUActivation"),
    }
    reasons = ({} if gpt_oss else reasons) | {
        f"differs in the tensors {extras}": bool(extras),
        "had its forward replaced by another library": "forward" in vars(module),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def transformers_config(config: Any) -> Any:
    """Returns the config in transformers' own class. For some families, engines use their own or remote code's."""
    if config.model_type in remote_code.MODEL_TYPES:
        settings = {key: value for key, value in config.to_dict().items() if key not in ("model_type", "auto_map")}
        # vLLM's own model renames YaRN in the config, and vLLM may rename transformers' class for Kimi-K2.
        if (settings.get("rope_parameters") or {}).get("rope_type") == "deepseek_yarn":
            settings["rope_parameters"]["rope_type"] = "yarn"
        (own := transformers.DeepseekV3Config(**settings)).model_type = remote_code.FAMILY
        return own
    if not type(config).__module__.startswith(("vllm.", "sglang.")) or config.model_type not in CONFIG_MAPPING_NAMES:
        return config
    settings = copy.deepcopy(getattr(config, WHOLE_CONFIG, {})) or config.to_dict()
    return config_class(settings.pop("model_type"))(**settings)


def config_class(model_type: str) -> Any:
    """Returns transformers' own config class, even if an engine has registered another with `AutoConfig`."""
    return getattr(transformers, CONFIG_MAPPING_NAMES[model_type])


def auto_class(config: Any) -> Any:
    """Returns the transformers auto class that loads this config's whole model, including any vision tower."""
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def skeleton(config: Any, trust_remote_code: bool = False) -> Any:
    """Builds the model in BF16 on the meta device, which gives every shape without allocating memory."""
    with torch.device("meta"):
        return auto_class(config).from_config(
            copy.deepcopy(config),
            dtype=torch.bfloat16,
            attn_implementation="eager",
            trust_remote_code=trust_remote_code,
        )


def sampler_bytes(model: nn.Module, spec: ExecutionSpec) -> int:
    """Returns the total size of a sampler's weights, with the experts packed as the spec says and the rest in BF16."""
    total, meta = sum(2 * parameter.numel() for parameter in model.parameters()), torch.device("meta")
    for index, (_, module) in find_experts(model, spec).items():
        if spec.for_layer(index, layer_count(model.config)).quantized:
            for shape in layouts.shapes(module):
                total += sum(part.nbytes for part in PackedWeight.empty(shape, meta)) - 2 * math.prod(shape)
    return total


def tied_head(model: Any) -> tuple[str, str] | None:
    """Returns the names of the LM head's and the embedding's weights if the config ties them, or else None.

    Raises SettingError if the config ties them but the model does not.
    """
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or not (getattr(model.config, "tie_word_embeddings", False) and model._tied_weights_keys):
        return None
    if head.weight is not embedding.weight:
        raise SettingError(f"the model has an LM head of its own, but its config ties it to the embedding: {UNTIE}")
    names = {module: name for name, module in model.named_modules()}
    return f"{names[head]}.weight", f"{names[embedding]}.weight"


def checkpoint_names(model: nn.Module, spec: ExecutionSpec) -> dict[str, str]:
    """Maps state dict names to checkpoint names, which engines load by. Expert weights and a tied head are left out."""
    from transformers.core_model_loading import revert_weight_conversion

    experts = {f"{name}.{part}" for name, _ in find_experts(model, spec).values() for part in PROJECTIONS}
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in experts}
    if tied := tied_head(model):
        del state[tied[0]]
    saved = {id(tensor): name for name, tensor in revert_weight_conversion(model, dict(state)).items()}
    for name, tensor in state.items():
        if id(tensor) not in saved:
            raise SettingError(f"transformers rearranges {name} when it saves, which the weight sync does not support")
    return {name: saved[id(tensor)] for name, tensor in state.items()}
