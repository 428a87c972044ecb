"""Every place where the adapter attaches to vLLM."""

RELEASE = "0.24.0"

REGISTRATION = (
    "vllm.model_executor.layers.quantization:register_quantization_config",
    "vllm.model_executor.layers.quantization.base_config:QuantizationConfig.maybe_update_config",
    "vllm.model_executor.models.registry:ModelRegistry.register_model",
    # The one wrapped function: no plugin interface sees the whole config while it can still change.
    "vllm.config:VllmConfig.try_verify_and_update_config",
)
METHOD = (
    "vllm.model_executor.layers.fused_moe:FusedMoEMethodBase.apply",
    "vllm.model_executor.layers.fused_moe:RoutedExperts.forward_modular",
    "vllm.model_executor.layers.linear:UnquantizedLinearMethod",
)
STRICT = (
    "vllm.config:VllmConfig.use_v2_model_runner",
    "vllm.model_executor.layers.attention:Attention",
    "vllm.v1.attention.backend:AttentionBackend.get_preferred_block_size",
    "vllm.v1.attention.backend:AttentionMetadataBuilder.build",
    "vllm.v1.sample.sampler:Sampler.compute_logprobs",
    "vllm.v1.sample.ops.topk_topp_sampler:TopKTopPSampler.forward_native",
    "vllm.v1.worker.gpu_worker:Worker.load_model",
)
SEAMS = REGISTRATION + METHOD + STRICT
