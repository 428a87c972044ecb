"""Registers our quantization method with vLLM, and sets or refuses the settings that it depends on."""

import contextlib
import dataclasses
import functools
import os
from typing import Any

import torch
from vllm.config import CompilationMode, VllmConfig, get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.models.registry import ModelRegistry

from ... import record
from ...errors import SettingError
from ...patch_points import require_patch_points, wraps
from ...spec import ExecutionSpec
from . import draft_scheduler, graphs, patch_points, refusal

logger = init_logger("vllm.nvfp4_plugins")


class Nvfp4Config(QuantizationConfig):
    """vLLM's config class for our method. It reads the spec from the model's transformers config."""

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
        # These are imported late, so that only workers import vLLM's layers and loaders.
        from .method import choose_method
        from .sync import take_over_loading

        # There is no current config when vLLM calls this again after a weight update.
        if config := get_current_vllm_config_or_none():
            take_over_loading(config.load_config)
        return choose_method(layer, prefix, self.spec, self.layers)


@functools.cache
def register() -> None:
    """Registers the method and the strict models, and wraps vLLM's config check and engine core."""
    register_quantization_config(record.METHOD)(Nvfp4Config)
    ModelRegistry.register_model(record.STRICT_ARCHITECTURE, f"{__package__}.strict_model:StrictForCausalLM")
    ModelRegistry.register_model(record.HYBRID_ARCHITECTURE, f"{__package__}.hybrid_model:StrictHybridForCausalLM")
    refusal.guard_engine_core()

    @wraps(VllmConfig, "try_verify_and_update_config")
    def verify_and_configure(verify: Any, config: VllmConfig) -> None:
        largest_graph = config.compilation_config.max_cudagraph_capture_size
        verify(config)
        # vLLM verifies copies of a finished config again. Those have their quant_config.
        if getattr(config.model_config, "quantization", None) == record.METHOD and config.quant_config is None:
            if config.model_config.hf_config.model_type == "gpt_oss":  # vLLM's gpt-oss check overwrites this size
                config.compilation_config.max_cudagraph_capture_size = largest_graph
            _configure(config)

    @wraps(VllmConfig, "__post_init__")
    def finish(own: Any, config: VllmConfig) -> None:
        ours = getattr(config.model_config, "quantization", None) == record.METHOD and patch_points.has_v1_runner()
        late = ours and draft_scheduler.can_draft_late(config)
        with draft_scheduler.allowing_async_scheduling() if late else contextlib.nullcontext():
            own(config)

    if choice := getattr(VllmConfig, "use_v2_model_runner", None):
        # Where a release has both model runners, strict alignment takes V1, with which it has run on a GPU.
        VllmConfig.use_v2_model_runner = property(lambda config: not _is_strict(config) and choice.fget(config))

    if hasattr(VllmConfig, "_maybe_override_dynamic_sd_cudagraph_mode"):

        @wraps(VllmConfig, "_maybe_override_dynamic_sd_cudagraph_mode")
        def keep_graphs(override: Any, config: VllmConfig) -> None:
            # vLLM gives up full graphs if the drafts' length depends on the batch. Ours serve any lengths.
            if not _is_strict(config):
                override(config)


def _is_strict(config: Any) -> bool:
    return getattr(config.model_config, "architectures", None) in (
        [record.STRICT_ARCHITECTURE],
        [record.HYBRID_ARCHITECTURE],
    )


def _configure(config: Any) -> None:
    from ..settings import settle_spec
    from . import data_parallel
    from .arguments import engine_features

    require_patch_points("vllm", patch_points.RELEASES, patch_points.METHOD)
    model, hf_config = config.model_config, config.model_config.hf_config
    _restore_rope(model)
    features = engine_features(_arguments(config), os.environ)
    spec, line = settle_spec(record.as_trained(hf_config), features, config.parallel_config.tensor_parallel_size)
    if not model.is_moe:
        raise SettingError(f"{model.architecture} has no expert layer to quantize: drop --quantization {record.METHOD}")
    if spec.reference_only and not model.enforce_eager:
        raise SettingError(f"{spec.reference_only[0]} has no kernels for CUDA graphs: pass --enforce-eager")
    if config.parallel_config.data_parallel_size > 1 and (notice := data_parallel.configure(config, spec, line)):
        logger.warning(notice)
    setattr(hf_config, record.KEY, record.make_record(spec))
    # vLLM's cache of compiled graphs is keyed by this.
    config.additional_config = {**config.additional_config, record.METHOD: spec.fingerprint}
    logger.info(line)
    refusal.raise_refusals()
    if spec.alignment == "strict":
        _pin_strict(config)


def _restore_rope(model: Any) -> None:
    from vllm.transformers_utils.config import get_config

    from ..settings import restore_rope

    if callable(model.hf_overrides) or set(model.hf_overrides or ()) - {record.KEY}:
        where = model.hf_config_path or model.model, model.trust_remote_code, model.revision, model.code_revision
        restore_rope(model.hf_config, get_config(*where, model.config_format, token=model.hf_token))


def _arguments(config: Any) -> dict[str, Any]:
    parallel, cache = config.parallel_config, config.cache_config
    given = {
        **{
            name: value
            for name, value in vars(parallel).items()
            if name.endswith(("_parallel_size", "_eplb", "_filter"))
        },
        # `data_parallel` checks this. The rule is for trainers, whose sync would not know of these ranks.
        "data_parallel_size": None,
        "enable_return_routed_experts": any(
            getattr(part, "enable_return_routed_experts", False) for part in vars(config).values()
        ),
        "enable_lora": config.lora_config is not None,
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "speculative_config": config.speculative_config and _speculation(config),
        "attention_backend": config.attention_config.backend and config.attention_config.backend.name,
        "kv_cache_dtype": cache.cache_dtype,
        "kv_cache_dtype_skip_layers": cache.kv_cache_dtype_skip_layers,
        "compilation_config": {"mode": _chosen(config.compilation_config.mode)},
        "model_impl": config.model_config.model_impl,
        "worker_cls": parallel.worker_cls,
        "limit_mm_per_prompt": _media_limits(config.model_config),
        "block_size": cache.block_size if cache.user_specified_block_size else None,
    }
    return {name: _chosen(value) for name, value in given.items()}


def _speculation(config: Any) -> dict[str, Any]:
    """Returns the speculative config's entries, without those that vLLM has filled in from the target's."""
    model, ranks = config.model_config.model, config.parallel_config.tensor_parallel_size
    filled = {"model": model, "quantization": record.METHOD, "draft_tensor_parallel_size": ranks}
    return {name: value for name, value in vars(config.speculative_config).items() if value != filled.get(name)}


def _media_limits(model: Any) -> dict[str, int]:
    """Returns the limits on media per prompt that the user has set."""
    media = model.multimodal_config
    return {kind: media.get_limit_per_prompt(kind) for kind in media.limit_per_prompt} if media else {}


def _chosen(value: Any) -> Any:
    """Returns None for `RuntimeDefault()`, with which newer releases mark a setting that the user left unset."""
    return None if repr(value) == "RuntimeDefault()" else value


def _pin_strict(config: Any) -> None:
    from ...decoder.families import has_delta_nets

    require_patch_points("vllm", patch_points.RELEASES, patch_points.strict())
    model, name = config.model_config, record.STRICT_ARCHITECTURE
    if has_delta_nets(model.hf_config):
        require_patch_points("vllm", patch_points.RELEASES, patch_points.HYBRID)
        # vLLM asks this class for the size of a state. It is marked as text-only, so that vLLM refuses images.
        model._architecture = name = record.HYBRID_ARCHITECTURE
        model._model_info = dataclasses.replace(model._model_info, supports_multimodal=False)
        model.multimodal_config = None
        if config.speculative_config:
            draft_scheduler.use_our_scheduler(config, "speculation and delta nets")
    elif draft_scheduler.can_draft_late(config) and config.scheduler_config.async_scheduling is not False:
        draft_scheduler.use_our_scheduler(config, "SuffixDrafter under asynchronous scheduling")
    model.hf_config.architectures = model.model_arch_config.architectures = [name]
    model.model_arch_config.is_deepseek_mla = False  # to vLLM, our latent cache is an ordinary one
    config.parallel_config.worker_cls = f"{__package__}.strict_worker.StrictWorker"
    config.compilation_config.mode = CompilationMode.NONE
    # The spec chooses the cache. To vLLM the 8-bit one is a BF16 cache with smaller pages.
    config.cache_config.cache_dtype = "auto"
    if hasattr(config.cache_config, "calculate_kv_scales"):
        config.cache_config.calculate_kv_scales = False
    graphs.configure(config)
    if config.speculative_config and config.speculative_config.method == "mtp":
        # Our draft model follows the target's config, with its overrides. This one only locates the checkpoint.
        draft = config.speculative_config.draft_model_config
        draft.quantization, draft.max_model_len = None, model.max_model_len
