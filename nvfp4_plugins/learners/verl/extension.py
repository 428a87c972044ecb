"""verl's extension of the vLLM worker, with its buckets handed to a plugin's receiver."""

import functools
from typing import Any

from torch import Tensor
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

from ...plugins.hookspecs import Receiver
from .job import current_job


class WorkerExtension(vLLMColocateWorkerExtension):
    """Passes verl's weight buckets to the receiver that a plugin returns. Without one, verl loads them itself."""

    @functools.cached_property
    def _plugin_receiver(self) -> Receiver | None:
        return current_job().plugins.single("receive_weights", model=self.get_model())

    def update_weights_from_ipc(self, *arguments: Any, **keywords: Any) -> None:
        if receiver := self._plugin_receiver:
            receiver.restart()
        super().update_weights_from_ipc(*arguments, **keywords)
        if receiver:
            receiver.finish()

    def _update_weights(self, weights: list[tuple[str, Tensor]], *arguments: Any, **keywords: Any) -> None:
        if receiver := self._plugin_receiver:
            receiver.receive(weights)
        else:
            super()._update_weights(weights, *arguments, **keywords)

    def require_weight_version(self, version: int) -> None:
        """Raises `SyncError` unless this worker holds that weight version."""
        if receiver := self._plugin_receiver:
            receiver.require(version)
