"""verl's FSDP engine with the plugins' hooks. `model.external_lib` imports this, and fails loudly if it cannot."""

import dataclasses
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.utils.fsdp_utils import fsdp_version, load_fsdp_model_to_gpu, offload_fsdp_model_to_cpu
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import FSDPEngineWithLMHead
from verl.workers.utils.padding import response_from_nested

from ...models import strict
from ...models.replay import Replay
from ..scored import Scored
from ..status import Status
from .job import VENDOR, current_job
from .routes import sampler_routes
from .ulysses import attend_across_ranks

FIELDS = ("prompts", "responses", "response_mask", "rollout_log_probs")


def read_scored(batch: Any, learner: Tensor) -> list[Scored]:
    """From a batch with FIELDS, and the learner's values for its responses."""
    columns = (tensor.detach().cpu().unbind() for tensor in (*(batch[field] for field in FIELDS), learner))
    # A view would be pickled with its whole batch.
    return [Scored(*(tensor.clone() for tensor in row)) for row in zip(*columns)]


# verl's worker has no method that reaches its engine, but it runs any function, which can read this.
_status = Status()


def take_status() -> Status:
    status = dataclasses.replace(_status)
    _status.clipped_shares = []
    return status


_first_update: list[Scored] = []


def take_first_update() -> list[Scored]:
    """Every rank's sequences of the first update since the last sync, where there is no scoring pass."""
    sequences = _first_update.copy()
    _first_update.clear()
    return sequences


@dataclasses.dataclass
class Scores(ModelOutput):
    """What verl expects of a model under `use_fused_kernels`."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None


def _strict_forward(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor,
    temperature: float,
    limit: int | None,
    recompute: bool,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Scores:
    labels = input_ids.roll(-1, -1) if shift_labels is None else shift_labels
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
    attend = attend_across_ranks(position_ids) if attention_mask is None else None
    return Scores(*strict.score(model, labels, temperature or 1.0, limit, recompute=recompute, attend=attend, **inputs))


@EngineRegistry.register(model_type="language_model", backend=["fsdp", "fsdp2"], device="cuda", vendor=VENDOR)
class Engine(FSDPEngineWithLMHead):
    def _build_module(self) -> Any:
        model, plugins = super()._build_module(), current_job().plugins
        role = "reference" if self.engine_config.forward_only else "actor"
        plugins.call("prepare_learner", model=model, role=role)
        self._exporter = plugins.single("export_weights", model=model) if role == "actor" else None
        self._strict = strict.is_installed(model)
        if self._strict:
            model.forward = MethodType(_strict_forward, model)
        # Once, as counting a large tokenizer takes a tenth of a second.
        self._limit = len(self.model_config.tokenizer) if current_job().masks_vocabulary else None
        self._replay = Replay(model) if role == "actor" and current_job().replays_routes else None
        self._clipped = torch.zeros(2, dtype=torch.float64)
        # A list during a rollout's first update, if that must be compared with the sampler.
        self._scored: list[Scored] | None = None
        self._halted = False
        return model

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        if not self._strict:
            inputs, arguments = super().prepare_model_inputs(micro_batch)
            if self._replay:
                self._replay.routes = sampler_routes(micro_batch, inputs, arguments.get("pad_size"))
            return inputs, arguments
        # verl's own scoring divides by the temperature in BF16. On its fused path the model does the scoring.
        tensordict_utils.assign_non_tensor(micro_batch, use_fused_kernels=True)
        inputs, arguments = super().prepare_model_inputs(micro_batch)
        inputs |= {"limit": self._limit, "recompute": self.model_config.use_fused_kernels}
        return inputs, arguments

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> tuple[Tensor, dict[str, Any]]:
        loss, output = super().forward_step(micro_batch, loss_function, forward_only)
        if not forward_only and "actor/pg_clipfrac" in output["metrics"]:
            share, tokens = output["metrics"]["actor/pg_clipfrac"].aggregate(), int(micro_batch["loss_mask"].sum())
            self._clipped += torch.tensor([share * tokens, tokens])
        if not forward_only and self._scored is not None:
            learner = response_from_nested(output["model_output"]["log_probs"], micro_batch["response_mask"])
            self._scored += read_scored(micro_batch, learner)
        return loss, output

    def optimizer_step(self) -> float:
        counts, self._clipped = self._clipped.to(get_device_id()), torch.zeros_like(self._clipped)
        torch.distributed.all_reduce(counts, group=self.get_data_parallel_group())
        clipped, tokens = counts.tolist()
        if tokens:
            _status.clipped_shares.append(clipped / tokens)
        if self._scored is not None:
            self._report_first_update(self._scored)
            self._scored = None
        # The trainer is about to stop, and saves the weights that showed the gap.
        return 0.0 if self._halted else super().optimizer_step()

    def _report_first_update(self, own: list[Scored]) -> None:
        ranks: list[Any] = [None] * self.get_data_parallel_size()
        torch.distributed.all_gather_object(ranks, own, group=self.get_data_parallel_group())
        _first_update[:] = [sequence for rank in ranks for sequence in rank]
        stops = any(current_job().plugins.call("stops_on_any_gap"))
        self._halted = stops and any(map(Scored.differs, _first_update))

    def get_per_tensor_param(self, *arguments: Any, **keywords: Any) -> tuple[Iterator[tuple[str, Tensor]], Any]:
        self._scored = None if current_job().scoring == "own" else []
        if self._exporter is None:
            stream, adapters = super().get_per_tensor_param(*arguments, **keywords)
            return self._counted(stream), adapters
        # FSDP1 builds its state dict on the device. FSDP2's shards can move there one at a time.
        staged = fsdp_version(self.module) == 1
        if staged:
            load_fsdp_model_to_gpu(self.module)
        state = self.module.state_dict()
        if staged and self.is_param_offload_enabled:
            offload_fsdp_model_to_cpu(self.module)
        stream = self._exporter(state, torch.device(get_device_id()), current_job().bucket_bytes, _status.exports + 1)
        return self._counted(stream), None

    def _counted(self, stream: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        size = 0
        for name, tensor in stream:
            size += tensor.nbytes
            yield name, tensor
        _status.exports, _status.sync_bytes = _status.exports + 1, size
        _status.export_statistics = self._exporter.statistics if self._exporter else {}
