"""The patch points in SGLang: the names that the adapter wraps, subclasses or relies on."""

from typing import NamedTuple

from packaging.version import Version

from ...versions import comparable_release

RELEASES = ("0.5.12", "0.5.20", "1.0.1")
SPECULATION_RELEASE = "0.5.12"

_LAYERS = "sglang.srt.layers"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"

_REGISTRIES = (
    "sglang.srt.configs.model_config:AttentionArch.MLA",
    "sglang.srt.mem_cache.memory_pool:HybridReqToTokenPool.get_mamba_indices",
    "sglang.srt.mem_cache.memory_pool:MambaPool.mamba2_layer_cache",
    f"{_LAYERS}.attention.attention_registry:register_attention_backend",
    f"{_LAYERS}.quantization:QUANTIZATION_METHODS",
    "sglang.srt.models.registry:ModelRegistry.models",
    "sglang.srt.server_args:add_attention_backend_choices",
    "sglang.srt.server_args:add_quantization_method_choices",
)
_BASES = (
    f"{_LAYERS}.attention.base_attn_backend:AttentionBackend",
    f"{_LAYERS}.logits_processor:LogitsProcessor._compute_lm_head",
    f"{_LAYERS}.moe.fused_moe_triton:FusedMoE",
    f"{_LAYERS}.moe.token_dispatcher:StandardCombineInput",
    f"{_LAYERS}.quantization.base_config:FusedMoEMethodBase.apply",
    f"{_LAYERS}.sampler:SGLANG_RETURN_ORIGINAL_LOGPROB",
)
# SGLang's own hooks are not used, as it carries on when one cannot be applied.
_WRAPPED = (
    # Wrapped only if the plugin cannot attach, to raise the cause.
    "sglang.srt.configs.model_config:ModelConfig._verify_quantization",
    "sglang.srt.configs.model_config:ModelConfig._derive_hybrid_model",
    "sglang.srt.managers.scheduler:Scheduler.__init__",
    "sglang.srt.managers.scheduler:Scheduler._add_request_to_queue",
    "sglang.srt.managers.scheduler:Scheduler.handle_rpc_request",
    "sglang.srt.managers.tokenizer_manager:TokenizerManager._tokenize_one_request",
    "sglang.srt.managers.tp_worker:BaseTpWorker.get_weights_by_name",
    "sglang.srt.mem_cache.memory_pool:MHATokenToKVPool._create_buffers",
    "sglang.srt.model_executor.model_runner:adjust_config_with_unaligned_cpu_tp",
    "sglang.srt.model_loader.loader:_initialize_model",
    "sglang.srt.utils.torch_memory_saver_adapter:_TorchMemorySaverAdapterReal.pause",
    f"{_LAYERS}.sampler:Sampler.forward",
    f"{_RUNNER}.load_model",
)
_SPECULATION = (
    "sglang.srt.speculative.spec_info:SpeculativeAlgorithm.register",
    "sglang.srt.speculative.spec_registry:CustomSpecAlgo.is_speculative",
    # Called by our worker.
    "sglang.srt.managers.schedule_batch:ScheduleBatch.prepare_for_decode",
    "sglang.srt.managers.schedule_batch:ScheduleBatch.get_model_worker_batch",
    "sglang.srt.managers.schedule_batch:Req.check_finished",
    "sglang.srt.managers.schedule_batch:Req.update_spec_correct_drafts_histogram",
)


def can_speculate() -> bool:
    """Returns whether the installed release is the one that our speculative worker is written for."""
    return comparable_release("sglang") == Version(SPECULATION_RELEASE)


class Names(NamedTuple):
    """The names that differ between SGLang's releases."""

    resolve: str
    """The method of `ServerArgs` that resolves the arguments."""
    no_prefill_graphs: str
    updater: str
    """The class that loads updates."""
    update_methods: tuple[str, ...]
    backend_setup: str
    """The module that builds a runner's attention backend."""


def names() -> Names:
    """Returns the names for the installed release."""
    release = comparable_release("sglang") or Version(RELEASES[-1])
    updates: tuple[str, ...] = "update_weights_from_tensor", "update_weights_from_disk"
    if release.major:
        updates += ("end_weight_update",)
    if release < Version("0.5.20"):
        return Names("__post_init__", "disable_piecewise_cuda_graph", _RUNNER, updates, _RUNNER.partition(":")[0])
    updater = "sglang.srt.model_executor.model_runner_components.weight_updater:WeightUpdater"
    setup = "sglang.srt.model_executor.model_runner_components.attention_backend_setup"
    return Names("resolve_once", "disable_prefill_cuda_graph", updater, updates, setup)


def every() -> tuple[str, ...]:
    """Returns all patch points for the installed release, each as `module:attribute`."""
    own = names()
    renamed = (
        f"sglang.srt.server_args:ServerArgs.{own.resolve}",
        f"{own.backend_setup}:attn_backend_wrapper",
        *(f"{own.updater}.{name}" for name in own.update_methods),
    )
    return _REGISTRIES + _BASES + _WRAPPED + renamed + (_SPECULATION if can_speculate() else ())
