"""A planned job as arguments of verl's `main_ppo`."""

from .. import record
from ..spec import FIELDS, ExecutionSpec
from .gpus import NODE
from .job import Job
from .layouts import stage_layers
from .memory import Placement
from .samplers import MAX_SEQUENCES

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"


def _nodes(prefix: str, gpus: int) -> dict[str, object]:
    return {f"{prefix}.nnodes": -(-gpus // NODE), f"{prefix}.n_gpus_per_node": min(gpus, NODE)}


def _offloading(engine: str, placement: Placement) -> dict[str, object]:
    return {f"{_ACTOR}.{engine}.{part}_offload": placement.offload for part in ("param", "optimizer")}


def _fsdp(job: Job, placement: Placement) -> dict[str, object]:
    values = {f"{_ACTOR}.strategy": "fsdp2", **_offloading("fsdp_config", placement)}
    if job.layout.context > 1:  # a reference policy follows this key, and not the one in fsdp_config
        values[f"{_ACTOR}.ulysses_sequence_parallel_size"] = job.layout.context
    return values


def _megatron(job: Job, placement: Placement) -> dict[str, object]:
    layout, engine = job.layout, f"{_ACTOR}.megatron"
    overrides, optimizer = f"{engine}.override_transformer_config", f"+{_ACTOR}.optim.override_optimizer_config"
    values = {
        "model_engine": "megatron",
        f"{engine}.tensor_model_parallel_size": layout.tensor,
        f"{engine}.context_parallel_size": layout.context,
        f"{engine}.pipeline_model_parallel_size": layout.pipeline,
        f"{engine}.expert_model_parallel_size": layout.expert,
        f"{engine}.expert_tensor_parallel_size": 1,
        **_offloading("megatron", placement),
        f"{overrides}.recompute_granularity": "full",
        f"{overrides}.recompute_method": "uniform",
        f"{overrides}.recompute_num_layers": 1,
    }
    counts = stage_layers(job.shape.layers, layout.pipeline)
    for name, count in (("first", counts[0]), ("last", counts[-1])):
        if count < max(counts):
            values[f"+{overrides}.num_layers_in_{name}_pipeline_stage"] = count
    if layout.cpu_optimizer:
        values[f"{optimizer}.optimizer_cpu_offload"] = values[f"{optimizer}.use_precision_aware_optimizer"] = True
        values[f"{optimizer}.optimizer_offload_fraction"] = 1
    return values


def _sampler(job: Job, placement: Placement) -> dict[str, object]:
    sampler = placement.sampler
    values: dict[str, object] = {f"{_ROLLOUT}.tensor_model_parallel_size": sampler.tensor}
    if sampler.data > 1:
        values[f"{_ROLLOUT}.data_parallel_size"] = sampler.data
    if sampler.expert_parallel(job):
        values[f"{_ROLLOUT}.expert_parallel_size"] = sampler.gpus
    return values


def verl_flags(job: Job, placement: Placement) -> list[str]:
    """Returns the job's arguments. The user adds those for the model, the data and the algorithm."""
    work, setting = job.work, job.setting
    values: dict[str, object] = {
        **(_megatron if job.layout.megatron else _fsdp)(job, placement),
        **_nodes("trainer", job.learner_gpus),
        "trainer.v1.trainer_mode": setting.mode,
        "data.train_batch_size": work.batch,
        "data.max_prompt_length": work.prompt,
        "data.max_response_length": work.horizon,
        f"{_ACTOR}.ppo_mini_batch_size": work.batch // setting.updates,
        f"{_ACTOR}.use_dynamic_bsz": True,
        # verl multiplies this by the context parallel or Ulysses size, but not by the tensor parallel size.
        f"{_ACTOR}.ppo_max_token_len_per_gpu": placement.pass_tokens * job.layout.tensor,
        f"{_ROLLOUT}.name": "vllm",
        f"{_ROLLOUT}.n": work.samples,
        **_sampler(job, placement),
        f"{_ROLLOUT}.gpu_memory_utilization": placement.sampler_share,
        f"{_ROLLOUT}.max_num_seqs": MAX_SEQUENCES,
        # vLLM needs room for one sequence of this length, which is otherwise the model's greatest.
        f"{_ROLLOUT}.max_model_len": work.longest,
    }
    if setting.off_policy:
        values[f"trainer.v1.{setting.mode}.num_warmup_batches"] = setting.ahead
        # verl counts the versions that a response may span.
        values["trainer.v1.sampler.max_off_policy_threshold"] = setting.off_policy + 1
        values["trainer.v1.sampler.max_off_policy_strategy"] = "wait"
    if setting.sampler_gpus:
        values |= _nodes(_ROLLOUT, setting.sampler_gpus)
        values["trainer.v1.separate_async.parameter_sync_step"] = setting.updates
        values[f"{_ROLLOUT}.checkpoint_engine.backend"] = "nccl"
    flags = [f"{key}={value}" for key, value in values.items()]
    if setting.spec:
        flags += ["--plugin=nvfp4", *(f"--nvfp4={option}" for option in _spec_options(job, setting.spec))]
        flags += ["--nvfp4=ratio=own"] * (setting.can_smooth and setting.ratio == "own")
    return flags


def _spec_options(job: Job, spec: ExecutionSpec) -> list[str]:
    """Lists the spec's fields that differ from the default or from the spec that the model records.

    Training starts from the recorded spec, and the flags should also work for a copy of the model that has none.
    """
    bases = [base for base in (ExecutionSpec(), record.recorded_spec(job.shape.config)) if base]
    return changed_fields(spec, *bases)


def changed_fields(spec: ExecutionSpec, *bases: ExecutionSpec) -> list[str]:
    """`KEY=VALUE` for each field in which the spec differs from any of the bases."""
    values = {name: getattr(spec, name) for name in FIELDS}
    return [f"{name}={value}" for name, value in values.items() if any(getattr(base, name) != value for base in bases)]
