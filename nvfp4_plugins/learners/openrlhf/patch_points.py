"""The patch points in OpenRLHF: the names that the adapter wraps, replaces or relies on.

Ray pickles actor classes by value, so patches to them do not reach workers. The adapter wraps the plain classes that
they call.
"""

RELEASES = ("0.11.2",)

_ACTOR = "openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer"
_STRATEGY = "openrlhf.utils.deepspeed:DeepspeedStrategy"
_TRAINER = "openrlhf.trainer.ppo_trainer:BasePPOTrainer"

_DRIVER = (
    # Wrapped by `nvfp4 run`: it is the first function that sees the parsed arguments.
    "openrlhf.utils.config:hierarchize",
    # Replaced by a subclass, as the engine's arguments cannot be set from outside.
    "openrlhf.trainer.ray.vllm_engine:RolloutRayActor",
)
_WRAPPED = (
    f"{_STRATEGY}.prepare",
    f"{_STRATEGY}.save_ckpt",
    f"{_ACTOR}.ppo_train",
    f"{_ACTOR}.training_step",
    f"{_ACTOR}.broadcast_to_vllm",
    *(
        f"{_TRAINER}.{name}"
        for name in (
            "__init__",
            "init_checkpoint_states",
            "broadcast_to_vllm",
            "train_step",
            "save_logs_and_checkpoints",
        )
    ),
    "openrlhf.trainer.ppo_utils.experience_maker:RemoteExperienceMaker.make_experience_batch",
)
_USED = (
    "openrlhf.models:Actor.forward",
    "openrlhf.utils.agent:SingleTurnAgentExecutor",
    "openrlhf.trainer.ppo_utils.experience:make_experience_batch",
    "openrlhf.utils.vlm_utils:merge_mm_train_inputs",
    "openrlhf.trainer.ray.utils:get_physical_gpu_id",
    "openrlhf.trainer.ray.vllm_worker_wrap:WorkerWrap.init_process_group",
)


def every() -> tuple[str, ...]:
    """Returns all patch points, each as `module:attribute`."""
    return _DRIVER + _WRAPPED + _USED
