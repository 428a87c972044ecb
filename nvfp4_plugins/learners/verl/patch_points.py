"""The patch points in verl: the names that the adapter wraps, overrides or relies on."""

from ...patching import installed_release

RELEASES = ("0.9.1",)

_ENGINE = "verl.workers.engine.fsdp:FSDPEngineWithLMHead"
_MEGATRON = "verl.workers.engine.megatron:MegatronEngineWithLMHead"
_TRAINER = "verl.trainer.ppo.v1.trainer_base:PPOTrainer"
_EXTENSION = "verl.workers.rollout.vllm_rollout.utils:vLLMColocateWorkerExtension"
_VLLM = "verl.workers.rollout.vllm_rollout.vllm_async_server"
_SGLANG = "verl.workers.rollout.sglang_rollout.async_sglang_server"

DRIVER = (
    # Wrapped: it is the first function that sees the final config.
    "verl.utils.config:validate_config",
    # Replaced by subclasses, the way verl's own recipes do it.
    "verl.trainer.main_ppo:TaskRunnerV1",
    "verl.trainer.ppo.v1.trainer_base:TRAINER_REGISTRY",
    *(
        f"{_TRAINER}.{name}"
        for name in (
            "get_llm_client",
            "on_init_end",
            "on_sample_end",
            "on_step_end",
            "_submit_batch_to_rollout",
            "_compute_old_log_prob",
            "_compute_advantage",
            "_update_actor",
            "_compute_metrics",
            "_save_checkpoint",
        )
    ),
    *(f"verl.workers.rollout.llm_server:{kind}LLMServerClient.generate" for kind in ("", "FullyAsync")),
    "verl.workers.rollout.utils:get_vision_placeholder_token_ids",
    "verl.workers.rollout.replica:RolloutReplicaRegistry.register",
    # Wrapped on each instance.
    "verl.checkpoint_engine:CheckpointEngineManager.update_weights",
    "verl.checkpoint_engine:CheckpointEngineManager.abort_replicas",
    "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer._sync_metadata_from_transfer_queue",
    "verl.single_controller.base.worker:Worker.execute_func_rank_zero",
    # Called, to learn which rows a worker's first update gets.
    "verl.utils.tensordict_utils:make_iterator",
    # Called by the probe.
    "verl.utils.ray_utils:auto_await",
)
LEARNER = (
    "verl.workers.engine:EngineRegistry.register",
    "verl.utils.ulysses:gather_seq_scatter_heads",
    *(
        f"{_ENGINE}.{name}"
        for name in (
            "_build_module",
            "get_per_tensor_param",
            "prepare_model_inputs",
            "forward_step",
            "infer_batch",
            "train_batch",
            "optimizer_step",
            "is_mp_src_rank_with_outputs",
        )
    ),
)
MEGATRON = (
    *(f"{_MEGATRON}.{name}" for name in ("_build_megatron_module", "postprocess_micro_batch_func", "save_checkpoint")),
    *(f"{_MEGATRON}.{name}" for name in ("_lm_head_logits_processor", "_maybe_enable_fused_kernels")),
    "verl.utils.megatron_utils:load_megatron_model_to_gpu",
    "verl.utils.megatron_utils:get_hf_model_checkpoint_path",
)
_SAMPLERS = {
    "vllm": (
        f"{_EXTENSION}.update_weights_from_ipc",
        f"{_EXTENSION}._update_weights",
        f"{_VLLM}:vLLMHttpServer.run_server",
        f"{_VLLM}:vLLMHttpServer.generate",
        f"{_VLLM}:vLLMReplica",
    ),
    "sglang": (
        f"{_SGLANG}:SGLangHttpServer.launch_server",
        f"{_SGLANG}:SGLangHttpServer.set_global_steps",
        f"{_SGLANG}:SGLangReplica",
        # Replaced in the server's process, where verl reads it as it starts the schedulers.
        "sglang.srt.entrypoints.engine:run_scheduler_process",
    ),
}


def every() -> tuple[str, ...]:
    """Returns the patch points of the driver, the FSDP engine and each installed inference engine."""
    return (
        DRIVER + LEARNER + tuple(point for name, own in _SAMPLERS.items() if installed_release(name) for point in own)
    )
