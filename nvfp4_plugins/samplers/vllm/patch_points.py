"""The patch points in vLLM: the names that the adapter wraps, replaces or relies on."""

from importlib.util import find_spec
from pathlib import Path

RELEASES = ("0.24.0", "0.29.0", "0.36.0")

REGISTRATION = (
    "vllm.model_executor.layers.quantization:register_quantization_config",
    "vllm.model_executor.layers.quantization.base_config:QuantizationConfig.maybe_update_config",
    "vllm.model_executor.models.registry:ModelRegistry.register_model",
    # Wrapped: no plugin interface sees the whole config while it can still change.
    "vllm.config:VllmConfig.try_verify_and_update_config",
    # Wrapped, to keep asynchronous scheduling on with our drafter.
    "vllm.config:VllmConfig.__post_init__",
    # Wrapped, to refuse requests after a failed weight update.
    *(f"vllm.v1.engine.core:EngineCore.{name}" for name in ("collective_rpc", "step", "step_with_batch_queue")),
    "vllm.v1.request:RequestStatus.FINISHED_ERROR",
    "vllm.v1.serial_utils:run_method",
)
METHOD = (
    *(f"vllm.distributed:GroupCoordinator.{name}" for name in ("all_reduce", "send", "recv")),
    "vllm.model_executor.layers.fused_moe:FusedMoEMethodBase.apply",
    "vllm.model_executor.layers.fused_moe:RoutedExperts.forward_modular",
    "vllm.model_executor.layers.linear:UnquantizedLinearMethod",
    "vllm.model_executor.model_loader:get_model_loader",
    "vllm.transformers_utils.config:get_config",
    # Wrapped, to raise an error for a refused request.
    "vllm:LLM.generate",
    "vllm:LLM.chat",
    "vllm.v1.engine.async_llm:AsyncLLM.generate",
    # Wrapped, so that no update goes around the receiver.
    "vllm.model_executor.model_loader.reload.layerwise:get_layerwise_info",
    *(
        f"vllm.v1.worker.gpu_worker:Worker.{name}"
        for name in ("reload_weights", "start_weight_update", "finish_weight_update")
    ),
)
_STRICT = (
    "vllm.distributed:GroupCoordinator.all_gather",
    "vllm.model_executor.layers.attention:Attention",
    "vllm.model_executor.layers.attention.attention:unified_attention_with_output",
    "vllm.v1.attention.backend:AttentionBackend.get_preferred_block_size",
    "vllm.v1.attention.backend:AttentionMetadataBuilder.build",
    "vllm.v1.worker.gpu_worker:Worker.load_model",
)
HYBRID = (
    "vllm.model_executor.layers.mamba.abstract:MambaBase.get_kv_cache_spec",
    "vllm.model_executor.layers.mamba.mamba_utils:get_temporal_copy_spec",
    "vllm.v1.attention.backend:AttentionBackend.is_ssm",
    "vllm.v1.attention.backends.registry:MambaAttentionBackendEnum.GDN_ATTN",
)
_V1_RUNNER = (
    # Wrapped, to choose this runner.
    "vllm.config:VllmConfig.use_v2_model_runner",
    "vllm.v1.sample.sampler:Sampler.compute_logprobs",
    "vllm.v1.sample.sampler:Sampler.gather_logprobs",
    "vllm.v1.sample.rejection_sampler:RejectionSampler.apply_logits_processors",
    # The first is wrapped on the strict worker's instance, to draw a token in one launch.
    *(f"vllm.v1.sample.sampler:Sampler.{name}" for name in ("forward", "apply_logits_processors", "apply_temperature")),
    # Wrapped on the strict worker's instance, to add graphs of mixed batches.
    "vllm.v1.cudagraph_dispatcher:CudagraphDispatcher.initialize_cudagraph_keys",
    "vllm.v1.cudagraph_dispatcher:CudagraphDispatcher._create_padded_batch_descriptor",
    "vllm.v1.sample.ops.topk_topp_sampler:TopKTopPSampler.forward_native",
    # Replaced, in a strict worker's process.
    "vllm.v1.sample.rejection_sampler:RejectionSampler.forward",
    "vllm.v1.sample.logits_processor.builtin:MinPLogitsProcessor.apply",
    "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p",
)
SPECULATION = (
    "vllm.v1.spec_decode.custom_class_proposer:create_custom_proposer",
    # Wrapped, to keep our graphs.
    "vllm.config:VllmConfig._maybe_override_dynamic_sd_cudagraph_mode",
    # Replaced and wrapped on the instance of a strict worker that speculates.
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner._is_uniform_decode",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner.execute_model",
    # The same, for our drafter under asynchronous scheduling.
    *(
        f"vllm.v1.worker.gpu_model_runner:GPUModelRunner.{name}"
        for name in ("_model_forward", "_sample", "_bookkeeping_sync", "sample_tokens", "_copy_draft_token_ids_to_cpu")
    ),
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner._calc_spec_decode_metadata",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner._get_valid_sampled_token_count",
    "vllm.v1.worker.gpu_model_runner:update_num_computed_tokens_for_batch_change",
    # Replaced while a config with our drafter is built.
    "vllm.config.vllm:NgramGPUTypes",
    # Replaced and wrapped on the runner's and the scheduler's instances, if the model has delta nets.
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner._update_states_after_model_execute",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner._get_mamba_bufs",
    "vllm.v1.core.sched.async_scheduler:AsyncScheduler.schedule",
)
MTP = (
    "vllm.utils.torch_utils:set_default_torch_dtype",
    # Overridden in our subclass, which also sets `_draft_attn_layer_names`.
    *(f"vllm.v1.spec_decode.eagle:EagleProposer.{name}" for name in ("load_model", "model_returns_tuple")),
)
# Replaced, in a strict worker's process.
_V2_RUNNER = (
    "vllm.v1.worker.gpu.sample.logprob:compute_token_logprobs",
    "vllm.v1.worker.gpu.sample.sampler:apply_top_k_top_p",
    *(f"vllm.v1.worker.gpu.sample.states:apply_{name}" for name in ("temperature", "min_p", "top_k_top_p")),
)


def has_v1_runner() -> bool:
    """Returns whether the installed vLLM has the V1 model runner, without importing it. It is True without vLLM."""
    spec = find_spec("vllm")
    return (
        not (spec and spec.origin) or Path(spec.origin).with_name("v1").joinpath("worker/gpu_model_runner.py").exists()
    )


def strict() -> tuple[str, ...]:
    """Returns the patch points that strict alignment needs with the installed release's model runner."""
    return _STRICT + (_V1_RUNNER if has_v1_runner() else _V2_RUNNER)


def every() -> tuple[str, ...]:
    """Returns all patch points for the installed release, each as `module:attribute`."""
    return REGISTRATION + METHOD + HYBRID + strict() + (SPECULATION + MTP if has_v1_runner() else ())
