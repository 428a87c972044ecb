"""Lays the sampler's routes out as verl lays out a micro-batch's tokens."""

from typing import Any

import torch
from torch import Tensor
from verl.utils import ulysses

from ...errors import SettingError


def sampler_routes(micro_batch: Any, inputs: dict[str, Any], padding: int | None) -> Tensor:
    """Returns the sampler's expert ids for `Replay`, as [tokens, layers, top-k], with -1 where there is no route.

    `padding` is the number of tokens that verl appended to a packed batch, or None if each row is padded. Raises
    `SettingError` if the batch has no routes.
    """
    if "routed_experts" not in micro_batch:
        raise SettingError("routing replay is on, but the rollout has no routes: return them from your agent loop")
    nested = micro_batch["routed_experts"]
    rows, ends = nested.values().clone(), nested.offsets()[1:]
    # The sampler never routes a sequence's last token, and verl fills in zeros wherever a route is missing.
    rows[ends - 1] = -1
    if rows.shape[-1] > 1:
        rows[(rows == 0).all(-1)] = -1
    if padding is None:
        real = inputs["attention_mask"].bool().flatten()
        return rows.new_full((len(real), *rows.shape[1:]), -1).index_put_((real,), rows)
    rows = torch.cat([rows, rows.new_full((padding, *rows.shape[1:]), -1)])
    # The length of the ids does not show Ulysses, as a multimodal model slices their embeddings itself.
    whole = ulysses.get_ulysses_sequence_parallel_world_size() == 1
    return rows if whole else ulysses.slice_input_tensor(rows, 0, padding=False)
