"""Reads and scores verl's batches, and finds which rows each update gets and which agent loop made them."""

import dataclasses
import random
from typing import Any

import torch
import transfer_queue
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils
from verl.workers.utils.padding import response_from_nested

_SINGLE_TURN = "single_turn_agent"


@dataclasses.dataclass(frozen=True)
class MiniBatches:
    """How verl splits a batch: each data-parallel rank gets an equal run of rows, and cuts it into mini-batches."""

    rows: int
    ranks: int
    size: int
    """The rows of one update, over all ranks."""
    shuffle: bool
    seed: int

    def _runs(self) -> list[range]:
        length = self.rows // self.ranks
        return [range(start, start + length) for start in range(0, self.rows, length)]

    def random_order(self, step: int) -> list[int]:
        """Returns a shuffle that gives each row an equal chance of the first update, and keeps it on its rank."""
        generator = random.Random(f"{self.seed} {step}")
        return [row for run in self._runs() for row in generator.sample(run, len(run))]

    def first(self) -> set[int]:
        """Returns the rows of the first update, by running the iterator that verl's workers use."""
        found: set[int] = set()
        for rank, run in enumerate(self._runs()):
            own = TensorDict({"row": torch.tensor(run)}, batch_size=len(run))
            options = {"epochs": 1, "seed": self.seed + rank, "dataloader_kwargs": {"shuffle": self.shuffle}}
            found.update(next(tensordict_utils.make_iterator(own, self.size // self.ranks, **options))["row"].tolist())
        return found


def fetch(batch: Any, *fields: str) -> Any:
    """Reads fields of the batch from verl's transfer queue, as a TensorDict."""
    return transfer_queue.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=list(fields))


def store(batch: Any, fields: Any) -> Any:
    """Writes a TensorDict of fields to verl's transfer queue, and returns the batch's new metadata."""
    return transfer_queue.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)


def score(actor: Any, batch: Any, **options: Any) -> Tensor:
    """Returns the actor's log-probabilities of the responses as a nested tensor. `old_log_probs` is not changed."""
    options = {**batch.extra_info, "calculate_entropy": False, "compute_loss": False, **options}
    actor.compute_log_prob(dataclasses.replace(batch, extra_info=options))
    data = fetch(batch, "log_probs", "response_mask")
    return response_from_nested(data["log_probs"], data["response_mask"])


def mend_positions(data: Any) -> None:
    """Repairs multimodal RoPE's nested `position_ids` in place, if all rows are equally long.

    torch then takes the RoPE axes for the ragged dimension, and verl fails. Equal lengths are likely among the rows
    that finished last, as they end at the length limit.
    """
    positions = data["position_ids"]
    if positions.is_nested and positions.dim() == 3 and positions.offsets()[-1] != data["input_ids"].offsets()[-1]:
        data["position_ids"] = tensordict_utils.nested_tensor_from_tensor_list(positions.values().chunk(len(data)), 2)


def names_custom_loop(prompts: Any) -> bool:
    """Returns whether any row of the dataset names an agent loop other than the single-turn one."""
    names = tensordict_utils.get(prompts, "agent_name", default=_SINGLE_TURN)
    return any(name != _SINGLE_TURN for name in ([names] if isinstance(names, str) else names))


def shows_custom_loop(data: Any) -> bool:
    """Returns whether any trajectory has more than a prompt and an answer, or tokens that were not sampled."""
    rows = zip(data["num_turns"], data["response_mask"].unbind())
    # The rows with which verl pads a batch have 0 turns.
    return any(turns > 2 or (turns and not mask.all()) for turns, mask in rows)
