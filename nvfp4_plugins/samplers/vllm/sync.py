"""Connects vLLM to the weight sync: for a learner's worker extension, and for vLLM's own endpoints when patched."""

from typing import Any

from vllm.distributed import get_tp_group

from ... import record
from ...ranks import Ranks
from ...sync.receiver import Receiver
from ...sync.updates import Updates
from ..weights import connect


def updates_of(model: Any) -> Updates:
    if not hasattr(model, "nvfp4_updates"):
        model.nvfp4_own_loader = model.load_weights
        model.nvfp4_updates = connect(model, Ranks(get_tp_group()), model.load_weights)
    return model.nvfp4_updates


def receiver_of(worker: Any) -> Receiver | None:
    """The worker's one receiver, or None if it does not run our method."""
    return updates_of(worker.get_model()).receiver if worker.model_config.quantization == record.METHOD else None


def start_reload(model: Any) -> None:
    """The patch calls this in place of vLLM's reload, which rebuilds each layer and lets an incomplete one pass."""
    updates = updates_of(model)
    updates.restart()
    model.load_weights = updates.load


def finish_reload(model: Any) -> None:
    model.load_weights = model.nvfp4_own_loader
    model.nvfp4_updates.finish()
