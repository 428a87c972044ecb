"""OpenRLHF's extension of the vLLM worker, taking packed buckets by either of its transports."""

import pickle

import torch
from openrlhf.trainer.ray.utils import get_physical_gpu_id
from openrlhf.trainer.ray.vllm_worker_wrap import WorkerWrap

from ...samplers.vllm.sync import updates_of
from ...sync import buckets


class WorkerExtension(WorkerWrap):
    def receive_broadcast(self, layout: str, size: int) -> None:
        bucket = torch.empty(size, dtype=torch.uint8, device=self.device)
        if self._model_update_with_ray:
            from ray.util import collective

            collective.broadcast(bucket, 0, group_name=self._model_update_group)
        else:
            self._model_update_group.broadcast(bucket, src=0, stream=torch.cuda.current_stream())
        updates_of(self.get_model()).receiver.receive(buckets.unpack(bucket, layout))

    def receive_shared(self, layout: str, handles: dict[str, bytes]) -> None:
        rebuild, arguments = pickle.loads(handles[get_physical_gpu_id()])
        # The seventh is the card's number, which the two processes count differently.
        bucket = rebuild(*arguments[:6], self.device.index, *arguments[7:])
        updates_of(self.get_model()).receiver.receive(buckets.unpack(bucket, layout))
        torch.cuda.synchronize()

    def finish_sync(self) -> None:
        updates_of(self.get_model()).receiver.finish()

    def require_weight_version(self, version: int) -> None:
        updates_of(self.get_model()).receiver.require(version)
