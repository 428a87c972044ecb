"""Every place where the adapter attaches to verl."""

RELEASE = "0.9.1"

_ENGINE = "verl.workers.engine.fsdp:FSDPEngineWithLMHead"
_TRAINER = "verl.trainer.ppo.v1.trainer_sync:PPOTrainerSync"
_EXTENSION = "verl.workers.rollout.vllm_rollout.utils:vLLMColocateWorkerExtension"

DRIVER = (
    # Wrapped: it is the first function that sees the final config.
    "verl.utils.config:validate_config",
    # Replaced by subclasses, the way verl's own recipes do it.
    "verl.trainer.main_ppo:TaskRunnerV1",
    "verl.trainer.ppo.v1.trainer_base:TRAINER_REGISTRY",
    *(
        f"{_TRAINER}.{name}"
        for name in (
            "on_init_end",
            "on_step_end",
            "_compute_old_log_prob",
            "_update_actor",
            "_compute_metrics",
            "_save_checkpoint",
        )
    ),
    "verl.single_controller.base.worker:Worker.execute_func_rank_zero",
    "verl.utils.checkpoint.checkpoint_manager:find_latest_ckpt_path",
)
LEARNER = (
    "verl.workers.engine:EngineRegistry.register",
    *(
        f"{_ENGINE}.{name}"
        for name in (
            "_build_module",
            "get_per_tensor_param",
            "prepare_model_inputs",
            "forward_step",
            "optimizer_step",
        )
    ),
)
SAMPLER = (f"{_EXTENSION}.update_weights_from_ipc", f"{_EXTENSION}._update_weights")
SEAMS = DRIVER + LEARNER + SAMPLER
