"""OpenRLHF's extension of the vLLM worker, taking packed buckets by either of its transports."""

import pickle

import torch
from openrlhf.trainer.ray.utils import get_physical_gpu_id
from openrlhf.trainer.ray.vllm_worker_wrap import WorkerWrap

from ...samplers.vllm.sync import updates_of
from ...sync import buckets


class WorkerExtension(WorkerWrap):
    """Receives packed weights in a vLLM worker. The learner calls these methods through `collective_rpc`."""

    def receive_broadcast(self, layout: str, size: int) -> None:
        """Receives a bucket of `size` bytes by broadcast from the learner's first rank."""
        bucket = torch.empty(size, dtype=torch.uint8, device=self.device)
        if self._model_update_with_ray:
            from ray.util import collective

            collective.broadcast(bucket, 0, group_name=self._model_update_group)
        else:
            self._model_update_group.broadcast(bucket, src=0, stream=torch.cuda.current_stream())
        updates_of(self.get_model()).receiver.receive(buckets.unpack(bucket, layout))

    def receive_shared(self, layout: str, handles: dict[str, bytes]) -> None:
        """Reads a bucket through CUDA IPC. `handles` has a pickled handle for each physical GPU."""
        rebuild, arguments = pickle.loads(handles[get_physical_gpu_id()])
        # The seventh argument is the GPU's index, which differs between the two processes.
        bucket = rebuild(*arguments[:6], self.device.index, *arguments[7:])
        updates_of(self.get_model()).receiver.receive(buckets.unpack(bucket, layout))
        torch.cuda.synchronize()

    def finish_sync(self) -> None:
        """Ends the sync. Raises `SyncError` if it was bad or incomplete."""
        updates_of(self.get_model()).receiver.finish()

    def require_weight_version(self, version: int) -> None:
        """Raises `SyncError` unless this worker holds that weight version."""
        updates_of(self.get_model()).receiver.require(version)
