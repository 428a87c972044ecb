"""Registers our quantization method with SGLang, and sets or refuses the server arguments that it depends on."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.model_config import get_config
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.server_args import ServerArgs, add_attention_backend_choices, add_quantization_method_choices
from transformers import PretrainedConfig

from ... import log, record
from ...errors import SettingError
from ...patch_points import wraps
from ...sequences import KEY_TILE
from . import data_parallel, patch_points


class Nvfp4Config(QuantizationConfig):
    """SGLang's config class for our method. It holds nothing, as the spec travels in the model's config."""

    def get_name(self) -> str:
        return record.METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Nvfp4Config":
        return cls()

    def get_scaled_act_names(self) -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from .method import choose_method

        return choose_method(layer, prefix)


def register() -> None:
    """Registers the method and its attention backend, and wraps SGLang's argument handling. Call it once."""
    from . import scheduler

    scheduler.attach()
    if patch_points.can_speculate():
        from . import speculation

        speculation.register()

    @wraps(ServerArgs, patch_points.names().resolve)
    def configure(resolve: Any, arguments: Any) -> None:
        if arguments.quantization is None and _holds_export(arguments.model_path):
            arguments.quantization = record.METHOD
        if arguments.quantization == record.METHOD and not getattr(arguments, "_resolution_finished", False):
            _configure(arguments)
        resolve(arguments)

    add_attention_backend_choices([record.METHOD])
    add_quantization_method_choices([record.METHOD])
    # This comes last, so that no engine runs the method without its checks.
    QUANTIZATION_METHODS[record.METHOD] = Nvfp4Config


def _holds_export(folder: str) -> bool:
    """Returns whether the folder is an export. SGLang would find out only after it has resolved its arguments."""
    try:
        return record.is_our_quantization(
            json.loads(Path(folder, "config.json").read_bytes()).get("quantization_config")
        )
    except (OSError, ValueError):  # a hub name, or a fault that SGLang reports
        return False


def _overridden_config(arguments: Any, overrides: dict[str, Any]) -> Any:
    """Returns the overridden config. Completes `overrides` in place where SGLang would lose part of a nested entry."""
    from ...models.layout import WHOLE_CONFIG, config_class
    from ..settings import restore_rope

    original = get_config(arguments.model_path, arguments.trust_remote_code, arguments.revision)
    # SGLang's classes for the families with delta nets drop `layer_types`, and Qwen3-Next's drops `rope_parameters`.
    if lossy := original.model_type in ("qwen3_next", "qwen3_5_moe"):
        original = config_class(original.model_type).from_pretrained(arguments.model_path, revision=arguments.revision)
    config = copy.deepcopy(original)
    for key in overrides:
        if isinstance(getattr(original, key, None), PretrainedConfig):
            raise SettingError(f"SGLang would replace all of the model's {key} with its override: edit config.json")
    overrides.pop(WHOLE_CONFIG, None)
    config.update(overrides)
    if restore_rope(config, original):
        overrides.pop("rope_scaling", None)
        overrides["rope_parameters"] = config.rope_parameters
    if lossy:
        overrides[WHOLE_CONFIG] = record.as_trained(config).to_dict()
    return config


def _configure(arguments: Any) -> None:
    from ...decoder.families import has_delta_nets
    from ..settings import settle_spec
    from .arguments import NAMES, engine_features
    from .delta_net import refuse_images

    overrides = json.loads(arguments.json_model_override_args or "{}")
    config = _overridden_config(arguments, overrides)
    given = {name: getattr(arguments, name, None) for name in NAMES}
    if (groups := data_parallel.groups(arguments)) > 1:
        # `data_parallel` checks these. Their rules are for trainers, whose sync does not know of such a server.
        given |= {"dp_size": None, "enable_dp_attention": None}
    if arguments.tp_size % groups:
        raise SettingError(f"with enable_dp_attention, tp_size must be a multiple of dp_size={groups}")
    features = engine_features(given, os.environ)
    spec, line = settle_spec(record.as_trained(config), features, arguments.tp_size // groups)
    if groups > 1:
        data_parallel.configure(arguments, spec, line)
    if spec.reference_only and not arguments.disable_cuda_graph:
        raise SettingError(f"{spec.reference_only[0]} has no kernels for CUDA graphs: pass --disable-cuda-graph")
    log.say(line.removeprefix("nvfp4: "), stderr=True)

    overrides[record.KEY] = record.make_record(spec)
    # Our ranks hold whole experts in any case, and they need global expert ids.
    arguments.ep_size = 1
    arguments.dtype, arguments.moe_runner_backend = "bfloat16", "triton"
    arguments.disable_shared_experts_fusion = True
    setattr(arguments, patch_points.names().no_prefill_graphs, True)
    if spec.alignment == "strict":
        overrides["architectures"] = [record.STRICT_ARCHITECTURE]
        arguments.attention_backend, arguments.page_size = record.METHOD, arguments.page_size or KEY_TILE
        # The spec chooses the cache. To SGLang the 8-bit one is a BF16 cache with narrower heads.
        arguments.kv_cache_dtype = "auto"
        if has_delta_nets(config):
            # With pages of 64 tokens, SGLang's prefix cache needs states that only its own kernels write.
            log.warn("strict delta nets run text only, and without SGLang's radix cache")
            arguments.disable_radix_cache, arguments.enable_multimodal = True, False
            refuse_images()
    elif config.model_type == "mixtral":
        raise SettingError("SGLang's quantized Mixtral has no fused experts: use strict alignment, or vLLM")
    arguments.json_model_override_args = json.dumps(overrides)
