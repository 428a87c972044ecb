"""verl's extension of the vLLM worker, with its buckets handed to our receiver."""

from typing import Any

from torch import Tensor
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

from ...samplers.vllm.sync import receiver_of


class WorkerExtension(vLLMColocateWorkerExtension):
    """Passes verl's weight buckets to our receiver. A worker that does not run our method keeps verl's loading."""

    def update_weights_from_ipc(self, *arguments: Any, **keywords: Any) -> None:
        if receiver := receiver_of(self):
            receiver.restart()
        super().update_weights_from_ipc(*arguments, **keywords)
        if receiver:
            receiver.finish()

    def _update_weights(self, weights: list[tuple[str, Tensor]], *arguments: Any, **keywords: Any) -> None:
        if receiver := receiver_of(self):
            receiver.receive(weights)
        else:
            super()._update_weights(weights, *arguments, **keywords)

    def require_weight_version(self, version: int) -> None:
        """Raises `SyncError` unless this worker holds that weight version."""
        if receiver := receiver_of(self):
            receiver.require(version)
