"""OpenRLHF's extension of the vLLM worker, which takes an exporter's buckets by either of its transports."""

import json
import pickle

import torch
from openrlhf.trainer.ray.utils import get_physical_gpu_id
from openrlhf.trainer.ray.vllm_worker_wrap import WorkerWrap

from ...plugins.manager import Plugins
from ...sync import buckets


class WorkerExtension(WorkerWrap):
    """Passes the learner's buckets to a plugin's receiver. These methods are called through `collective_rpc`."""

    def load_plugins(self, settings: str) -> None:
        """Asks the plugins for their receiver, as the engine starts. `settings` is `Plugins.settings` as JSON."""
        self._plugin_receiver = Plugins(json.loads(settings)).single("receive_weights", model=self.get_model())

    def _load_bucket(self, bucket: torch.Tensor, layout: str) -> None:
        load = self._plugin_receiver.receive if self._plugin_receiver else self.get_model().load_weights
        load(buckets.unpack(bucket, layout))

    def receive_broadcast(self, layout: str, size: int) -> None:
        """Receives a bucket of `size` bytes by broadcast from the learner's first rank."""
        bucket = torch.empty(size, dtype=torch.uint8, device=self.device)
        if self._model_update_with_ray:
            from ray.util import collective

            collective.broadcast(bucket, 0, group_name=self._model_update_group)
        else:
            self._model_update_group.broadcast(bucket, src=0, stream=torch.cuda.current_stream())
        self._load_bucket(bucket, layout)

    def receive_shared(self, layout: str, handles: dict[str, bytes]) -> None:
        """Reads a bucket through CUDA IPC. `handles` has a pickled handle for each physical GPU."""
        rebuild, arguments = pickle.loads(handles[get_physical_gpu_id()])
        # The seventh argument is the GPU's index, which differs between the two processes.
        bucket = rebuild(*arguments[:6], self.device.index, *arguments[7:])
        self._load_bucket(bucket, layout)
        torch.cuda.synchronize()

    def finish_sync(self) -> None:
        """Ends the sync. Raises `SyncError` if it was bad or incomplete."""
        if self._plugin_receiver:
            self._plugin_receiver.finish()

    def require_weight_version(self, version: int) -> None:
        """Raises `SyncError` unless this worker holds that weight version."""
        if self._plugin_receiver:
            self._plugin_receiver.require(version)
