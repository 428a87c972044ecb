"""verl's FSDP engine with the plugins' hooks. `model.external_lib` imports this, and fails loudly if it cannot."""

import dataclasses
from types import MethodType
from typing import Any

from torch import Tensor
from transformers.utils import ModelOutput
from verl.utils import tensordict_utils
from verl.utils.fsdp_utils import fsdp_version, load_fsdp_model_to_gpu, offload_fsdp_model_to_cpu
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import FSDPEngineWithLMHead

from ...models.replay import Replay
from ...plugins.hookspecs import Batch
from .attention import attention_for_loading
from .hooked import Hooked
from .job import VENDOR, current_job
from .ratio import RatioPass
from .routes import sampler_routes
from .ulysses import sequence_shards
from .vocabulary import banned_ids, hide_ids, ids_to_keep, sampled_ids


@dataclasses.dataclass
class Scores(ModelOutput):
    """The output that verl expects of a model under `use_fused_kernels`."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None


def _scored_forward(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor,
    temperature: float,
    limit: int | None,
    banned: list[int],
    recompute: bool,
    shift_labels: Tensor | None = None,
    **extras: Any,
) -> Scores:
    """Replaces the model's `forward`, so that the plugin's scorer runs inside FSDP's hooks."""
    batch = Batch(
        input_ids,
        attention_mask,
        position_ids,
        labels=input_ids.roll(-1, -1) if shift_labels is None else shift_labels,
        temperature=temperature or 1.0,
        limit=limit,
        banned=banned,
        recompute=recompute,
        shards=sequence_shards() if attention_mask is None else None,
        extras=extras,
    )
    return Scores(*model.plugin_scorer.score_batch(model, batch))


@EngineRegistry.register(model_type="language_model", backend=["fsdp", "fsdp2"], device="cuda", vendor=VENDOR)
class Engine(Hooked, RatioPass, FSDPEngineWithLMHead):
    """Runs the plugins' hooks on the model before FSDP shards it, and lets a plugin's scorer score it."""

    def _build_module(self) -> Any:
        plugins = current_job().plugins
        self._scorer = current_job().scorer(self._role)
        with attention_for_loading(self.model_config.hf_config, self._scorer is not None, self._role):
            model = super()._build_module()
        plugins.call("prepare_learner", model=model, role=self._role)
        banned = self._banned = banned_ids(self.model_config)
        if self._role == "actor":
            self._start_exporter(model)
        if self._scorer:
            model.plugin_scorer, model.forward = self._scorer, MethodType(_scored_forward, model)
            self._limit = sampled_ids(self.model_config)
        elif limit := ids_to_keep(self.model_config, self._role):
            # This is registered before FSDP wraps the head, so that FSDP's own hooks see the masked logits.
            model.get_output_embeddings().register_forward_hook(
                lambda head, inputs, logits: hide_ids(logits, limit, banned)
            )
        self._replay = Replay(model) if self._role == "actor" and current_job().replays_routes else None
        return model

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        if self._scorer:
            # verl's own scoring divides by the temperature in BF16. On its fused path the model does the scoring.
            tensordict_utils.assign_non_tensor(micro_batch, use_fused_kernels=True)
        inputs, arguments = super().prepare_model_inputs(micro_batch)
        if self._scorer:
            inputs |= {"limit": self._limit, "banned": self._banned, "recompute": self.model_config.use_fused_kernels}
        if self._replay:
            self._replay.routes = sampler_routes(micro_batch, inputs, arguments.get("pad_size"))
        return inputs, arguments

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> tuple[Tensor, dict[str, Any]]:
        loss, output = super().forward_step(micro_batch, loss_function, forward_only)
        if not forward_only:
            self._note_update(micro_batch, output)
        return loss, output

    def _state(self) -> dict[str, Tensor]:
        # FSDP1 builds its state dict on the device. FSDP2's shards can move there one at a time.
        staged = fsdp_version(self.module) == 1
        if staged:
            load_fsdp_model_to_gpu(self.module)
        state = self.module.state_dict()
        if staged and self.is_param_offload_enabled:
            offload_fsdp_model_to_cpu(self.module)
        return state
