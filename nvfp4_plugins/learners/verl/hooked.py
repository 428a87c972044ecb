"""The code that the FSDP and Megatron engines share: the weight export, and the records that the trainer fetches."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.workers.engine import BaseEngine
from verl.workers.utils.padding import response_from_nested

from ...plugins.hookspecs import Destination, Exporter
from ..scored import Scored
from ..status import Status
from .job import current_job

FIELDS = ("prompts", "responses", "response_mask", "rollout_log_probs")
AGES = "weight_ages"
"""The batch field with each token's weight age. It exists only if rollouts can come from older weights."""
COMPARED = "every_token_compared"
"""Marks a batch that a scoring pass has compared with the sampler, so that its first update need not."""
Stream = Iterator[tuple[str, Tensor]]


def read_scored(batch: Any, learner: Tensor) -> list[Scored]:
    """Splits a batch with FIELDS into sequences on the CPU. `learner` has the responses' nested log-probabilities."""
    tensors = *(batch[field] for field in FIELDS), learner, *([batch[AGES]] if AGES in batch else [])
    columns = (tensor.detach().cpu().unbind() for tensor in tensors)
    # The rows are cloned, as a view would be pickled with its whole batch.
    return [Scored(*(tensor.clone() for tensor in row)) for row in zip(*columns)]


# This is a global because verl's worker has no method that reaches its engine, but can run any function.
status = Status()


def take_status() -> Status:
    """Returns the actor's status and resets its counters. The trainer runs this on the actor's first rank."""
    return status.take()


_first_update: list[Scored] = []


def take_first_update() -> list[Scored]:
    """Returns and clears all ranks' sequences of the first update since the last sync, if that was compared."""
    sequences = _first_update.copy()
    _first_update.clear()
    return sequences


class Hooked(BaseEngine):
    """Mixin for verl's engines that adds the weight export and the gap check. List it first in the bases."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._role = "reference" if self.engine_config.forward_only else "actor"
        self._exporter: Exporter | None = None
        self._clipped = torch.zeros(2, dtype=torch.float64)
        # This is a list only during a rollout's first update, and only if that must be compared with the sampler.
        self._scored: list[Scored] | None = None
        self._halted = False

    def _start_exporter(self, model: torch.nn.Module) -> None:
        ranks = current_job().expert_ranks
        # This is how verl pairs a learner rank with the sampler rank on its GPU. The receiver checks it.
        destination = Destination(torch.distributed.get_rank() % ranks, ranks) if ranks > 1 else None
        self._exporter = current_job().plugins.single("export_weights", model=model, destination=destination)

    def _state(self) -> Mapping[str, Any]:
        """Returns the state dict for the exporter."""
        raise NotImplementedError

    def _note_update(self, micro_batch: Any, output: dict[str, Any]) -> None:
        """Records a micro-batch's clipped tokens and scores. Only one of the ranks that share it does so."""
        if not self.is_mp_src_rank_with_outputs():
            return
        if "actor/pg_clipfrac" in output["metrics"]:
            share, tokens = output["metrics"]["actor/pg_clipfrac"].aggregate(), int(micro_batch["loss_mask"].sum())
            self._clipped += torch.tensor([share * tokens, tokens])
        if self._scored is not None:
            learner = response_from_nested(output["model_output"]["log_probs"], micro_batch["response_mask"])
            self._scored += read_scored(micro_batch, learner)

    def train_batch(self, data: Any, loss_function: Any) -> Any:
        if tensordict_utils.get(data, COMPARED, default=False):
            self._scored = None
        return super().train_batch(data, loss_function)

    def optimizer_step(self) -> float:
        """Takes the optimizer step, unless the first update has shown a gap that stops the run."""
        counts, self._clipped = self._clipped.to(get_device_id()), torch.zeros_like(self._clipped)
        torch.distributed.all_reduce(counts)
        clipped, tokens = counts.tolist()
        if tokens:
            status.clipped_shares.append(clipped / tokens)
        if self._scored is not None:
            self._report_first_update(self._scored)
            self._scored = None
        # After such a gap the trainer stops and saves a checkpoint, which must hold the weights that showed it.
        return 0.0 if self._halted else super().optimizer_step()

    def _report_first_update(self, own: list[Scored]) -> None:
        ranks: list[Any] = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(ranks, own)
        _first_update[:] = [sequence for rank in ranks for sequence in rank]
        stops = any(current_job().plugins.call("stops_on_any_gap"))
        self._halted = stops and any(map(Scored.differs, _first_update))

    def get_per_tensor_param(self, *arguments: Any, **keywords: Any) -> tuple[Stream, Any]:
        """Returns the stream for a weight sync, from the plugin's exporter if there is one."""
        self._scored = None if current_job().scoring == "own" else []
        if self._exporter is None:
            stream, adapters = super().get_per_tensor_param(*arguments, **keywords)
            return self._counted(stream), adapters
        device, version = torch.device(get_device_id()), status.exports + 1
        return self._counted(self._exporter(self._state(), device, current_job().bucket_bytes, version)), None

    def _counted(self, stream: Stream) -> Stream:
        size = 0
        for name, tensor in stream:
            size += tensor.nbytes
            yield name, tensor
        status.exports, status.sync_bytes = status.exports + 1, size
        status.export_statistics = self._exporter.statistics if self._exporter else {}
