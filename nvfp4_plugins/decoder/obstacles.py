"""Finds the features of a model that its description lacks. Each one is a named reason against strict alignment."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn

from ..models.experts import clamp
from ..models.layout import transformers_config
from ..models.remote_code import ignored_options
from ..models.unused import DRAFT_LAYERS
from ..ops.delta_net import HEAD_SIZES
from ..ops.strict import MAX_HEAD_SIZE, MAX_VOCABULARY
from .blocks import Block, DeltaNet, Description, Experts, LatentAttention, Mlp, Multimodal
from .families import FAMILIES

_MAX_LATENT, _MAX_ROTATED = 512, 64
_STATIC_ROPE = ("default", "linear", "yarn", "llama3")
# Config fields that affect no log-probability, or do so only through another field that the description reads.
_HARMLESS = {
    *(field.name for field in dataclasses.fields(transformers.PreTrainedConfig)),
    *("bos_token_id", "eos_token_id", "pad_token_id", "initializer_range", "use_cache", "tie_word_embeddings"),
    *("output_router_logits", "router_aux_loss_coef", "max_position_embeddings", "intermediate_size"),
    *("use_sliding_window", "max_window_layers", "layer_types", "pretraining_tp", *DRAFT_LAYERS),
}


class _Watched:
    """A config that notes which of its fields are read."""

    def __init__(self, config: Any) -> None:
        self._config, self.read = config, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.read.add(self._config.attribute_map.get(name, name))
        return getattr(self._config, name)


def in_config(config: Any) -> list[str]:
    """Lists the reasons why strict alignment cannot run a config, each with any remedy in parentheses."""
    config = transformers_config(config)
    if config.model_type not in FAMILIES:
        return [f"the model is {config.model_type} (strict covers {', '.join(FAMILIES)})"]
    # Outside its text config, a multimodal config has only settings for images.
    config = config.get_text_config()
    watched: Any = _Watched(config)
    if (rope := watched.rope_parameters["rope_type"]) not in _STATIC_ROPE:
        return [f"the model's RoPE is {rope} (strict covers {', '.join(_STATIC_ROPE)})"]
    body = FAMILIES[config.model_type](watched).body
    if not (attention := body.attention):
        return ["the model has no layer with full attention (strict needs one)"]
    size, kinds = attention[0].head_size, set(getattr(config, "layer_types", None) or ())
    windows = "sliding_window" in watched.read  # whether the description uses the window
    activation, largest = watched.hidden_act, MAX_HEAD_SIZE
    checks = {
        "the model has a sliding window (strict has one for gpt-oss only)": (
            getattr(watched, "sliding_window", None) and not windows
        ),
        "the model's sliding layers have no sliding_window (set it, and drop vLLM's disable_sliding_window)": (
            windows and "sliding_attention" in kinds and not config.sliding_window
        ),
        "the model has is_causal=False (strict needs causal attention)": getattr(config, "is_causal", True) is False,
        f"the model's hidden_act is {activation} (strict needs silu)": activation not in ("silu", "swish"),
        f"the head size is {size} (strict needs a multiple of 8 up to {largest})": size % 8 or size > largest,
        f"the vocabulary is too large (strict allows {MAX_VOCABULARY})": config.vocab_size > MAX_VOCABULARY,
        "the model has attention_dropout (set it to 0)": watched.attention_dropout,
        "the model has router_jitter_noise (set it to 0)": getattr(watched, "router_jitter_noise", 0),
    }
    if body.mixers(DeltaNet):
        sizes = config.linear_key_head_dim, config.linear_value_head_dim
        checks |= {
            f"the delta net's keys and values have the sizes {sizes} (strict needs both to be one of {HEAD_SIZES})": (
                sizes[0] != sizes[1] or sizes[0] not in HEAD_SIZES
            ),
            f"the model has layer_types {sorted(kinds)}": kinds - {"linear_attention", "full_attention"},
        }
    if isinstance(latent := attention[0], LatentAttention):
        checks |= _latent_checks(latent, watched.num_key_value_heads, 2 * len(body.rope.frequencies))
    found = [text for text, holds in checks.items() if holds]
    found += [f"the model has {option}, which strict does not compute" for option in ignored_options(config.to_dict())]
    # An unknown field, such as one that a later transformers adds, is assumed harmless only at its default.
    for field in dataclasses.fields(config):
        value, known = getattr(config, field.name, field.default), _HARMLESS | watched.read
        if config.attribute_map.get(field.name, field.name) not in known and value != field.default:
            found.append(f"the model has {field.name}={value}, which strict does not compute")
    return found


def _latent_checks(block: LatentAttention, kv_heads: int, rope: int) -> dict[str, bool]:
    sizes = {
        "kv_lora_rank": (block.rank, _MAX_LATENT),
        "qk_rope_head_dim": (block.rotated_size, _MAX_ROTATED),
        "v_head_dim": (block.value_size, MAX_HEAD_SIZE),
    }
    return {
        f"the model has {kv_heads} KV heads (latent attention needs {block.heads})": kv_heads != block.heads,
        f"RoPE spans {rope} values (latent attention needs {block.rotated_size})": rope != block.rotated_size,
    } | {
        f"the model has {name}={size} (strict needs a multiple of 8 up to {most})": size not in range(8, most + 1, 8)
        for name, (size, most) in sizes.items()
    }


def described_modules(description: Description, model: Any) -> dict[str, Block]:
    """Maps the dotted name of each module that `model` should have to its block. The model may be a base model."""
    if model.base_model is model:
        return dict(dataclasses.replace(description.base, name="").walk())
    return dict(description.walk())


def in_model(description: Description, model: Any) -> list[str]:
    """Lists up to three differences between a transformers model's modules and its description."""
    return list(_differences(description, model))[:3]


def _differences(description: Description, model: Any) -> Iterator[str]:
    blocks, modules = described_modules(description, model), dict(model.named_modules(remove_duplicate=False))
    towers = [f"{path}.{block.tower}.".lstrip(".") for path, block in blocks.items() if isinstance(block, Multimodal)]
    for path, module in modules.items():
        if f"{path}.".startswith(tuple(towers)):
            continue
        block, kind = blocks.get(path), f"{type(module).__module__}.{type(module).__qualname__}"
        if block is None:
            has_silu = isinstance(blocks.get(path.rpartition(".")[0]), Mlp | Experts | DeltaNet)
            if type(module) is not nn.ModuleList and not (has_silu and kind.endswith((".SiLU", ".SiLUActivation"))):
                yield f"the model has the module {path}, which strict does not compute"
            continue
        if block is not description and kind not in description.classes[type(block)]:
            yield f"{path} is a {kind}, which strict does not compute"
        elif block is not description and "forward" in vars(module) and "nvfp4_block" not in vars(module):
            yield f"{path} had its forward replaced by another library"
        elif isinstance(block, Experts) and clamp(module) != block.clamp:
            yield f"the config gives {path} the activation {block.clamp}, but the model has {clamp(module)}"
        else:
            yield from _tensor_differences(path, block, module)
    yield from (f"the model lacks the module {path}" for path in blocks if path not in modules)


def _tensor_differences(path: str, block: Block, module: nn.Module) -> Iterator[str]:
    buffers = {name: x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set}
    # ZeRO-3 empties a parameter, and keeps its full shape in `ds_shape`.
    tensors: dict[str, Any] = {**module._parameters, **buffers}
    held = {name: tuple(getattr(x, "ds_shape", x.shape)) for name, x in tensors.items() if x is not None}
    described = block.tensors()
    for name in held | described:
        full = f"{path}.{name}".lstrip(".")
        if name not in described:
            yield f"the model has the tensor {full}, which strict does not use"
        elif held.get(name) != described[name]:
            yield f"the config gives {full} the shape {described[name]}, but the model has {held.get(name)}"
