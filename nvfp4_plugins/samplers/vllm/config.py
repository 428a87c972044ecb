"""Our quantization method as vLLM's config sees it, and the settings that it pins or refuses."""

import functools
import os
from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.models.registry import ModelRegistry

from ... import record
from ...errors import SettingError
from ...seams import require_seams
from ...spec import ExecutionSpec
from . import seams
from .arguments import engine_features

STRICT_MODEL = "Nvfp4StrictForCausalLM"
logger = init_logger("vllm.nvfp4_plugins")


class Nvfp4Config(QuantizationConfig):
    spec: ExecutionSpec
    layers: int

    @classmethod
    def get_name(cls) -> Any:
        return record.METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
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

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        self.spec = record.read_record(getattr(hf_config, record.KEY))
        self.layers = hf_config.get_text_config().num_hidden_layers

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from .method import choose_method

        return choose_method(layer, prefix, self.spec, self.layers)


@functools.cache
def register() -> None:
    register_quantization_config(record.METHOD)(Nvfp4Config)
    ModelRegistry.register_model(STRICT_MODEL, f"{__package__}.strict_model:StrictForCausalLM")
    verify = VllmConfig.try_verify_and_update_config

    @functools.wraps(verify)
    def verify_and_configure(config: VllmConfig) -> None:
        verify(config)
        # vLLM verifies copies of a finished config again. Those have their quant_config.
        if getattr(config.model_config, "quantization", None) == record.METHOD and config.quant_config is None:
            _configure(config)

    VllmConfig.try_verify_and_update_config = verify_and_configure


def _configure(config: Any) -> None:
    from ...models.alignment import resolve_alignment
    from ...models.layout import check_unquantized

    require_seams("vllm", seams.RELEASE, seams.METHOD)
    model, hf_config = config.model_config, config.model_config.hf_config
    check_unquantized(hf_config)
    features = engine_features(_arguments(config), os.environ)
    for feature in features:
        if feature.kind not in ("blocks_strict", "modified_distribution"):
            raise SettingError(f"{feature.setting} is not supported with {record.METHOD}: {feature.remedy}")
    if not model.is_moe:
        raise SettingError(f"{model.architecture} has no expert layer to quantize: drop --quantization {record.METHOD}")

    obstacles = [str(feature) for feature in features if feature.kind == "blocks_strict"]
    spec, line = resolve_alignment(record.recorded_spec(hf_config) or ExecutionSpec(), hf_config, obstacles)
    if spec.reference_only and not model.enforce_eager:
        raise SettingError(f"{spec.reference_only[0]} has no kernels for CUDA graphs: pass --enforce-eager")
    setattr(hf_config, record.KEY, record.make_record(spec))
    # vLLM's cache of compiled graphs is keyed by this.
    config.additional_config = {**config.additional_config, record.METHOD: spec.fingerprint}
    logger.info("nvfp4: spec %s, %s", spec.fingerprint, line)
    if spec.alignment == "strict":
        _pin_strict(config)


def _arguments(config: Any) -> dict[str, Any]:
    parallel, cache = config.parallel_config, config.cache_config
    return {
        **{name: value for name, value in vars(parallel).items() if name.endswith("_parallel_size")},
        "enable_lora": config.lora_config is not None,
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "speculative_config": config.speculative_config and config.speculative_config.method,
        "attention_backend": config.attention_config.backend and config.attention_config.backend.name,
        "kv_cache_dtype": cache.cache_dtype,
        "compilation_config": {"mode": config.compilation_config.mode},
        "model_impl": config.model_config.model_impl,
        "worker_cls": parallel.worker_cls,
        "block_size": cache.block_size if cache.user_specified_block_size else None,
    }


def _pin_strict(config: Any) -> None:
    require_seams("vllm", seams.RELEASE, seams.STRICT)
    # Under this name vLLM also chooses its V1 model runner.
    config.model_config.hf_config.architectures = config.model_config.model_arch_config.architectures = [STRICT_MODEL]
    config.parallel_config.worker_cls = f"{__package__}.strict_worker.StrictWorker"
    compilation = config.compilation_config
    compilation.mode = CompilationMode.NONE
    if compilation.cudagraph_mode != CUDAGraphMode.NONE:
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
