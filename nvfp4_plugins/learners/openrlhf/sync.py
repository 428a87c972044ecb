"""Sends the actor's stream over OpenRLHF's transports, one bucket at a time."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import deepspeed
import ray
import torch
from openrlhf.trainer.ray.utils import get_physical_gpu_id
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from ...plugins.hookspecs import Exporter
from ...sync import buckets

BUCKET_BYTES = 512 << 20


class _Gathered(Mapping[str, Tensor]):
    """A state dict that all-gathers each ZeRO-3 parameter when it is read, so that only one is whole at a time."""

    def __init__(self, model: Any) -> None:
        self._state = model.state_dict(keep_vars=True)

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._state[name]
        if not hasattr(tensor, "ds_id"):
            return tensor
        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)


def _tell(trainer: Any, method: str, *arguments: Any) -> list[Any]:
    engines = trainer.vllm_engines if torch.distributed.get_rank() == 0 else []
    return [engine.collective_rpc.remote(method, *arguments) for engine in engines]


def _broadcast(trainer: Any, bucket: Tensor, layout: str) -> None:
    if not (calls := _tell(trainer, "receive_broadcast", layout, len(bucket))):
        return
    if trainer.args.vllm.sync_with_ray:
        from ray.util import collective

        collective.broadcast(bucket, 0, group_name=trainer._model_update_group)
    else:
        trainer._model_update_group.broadcast(bucket, src=0, stream=torch.cuda.current_stream())
    ray.get(calls)


def _share(trainer: Any, bucket: Tensor, layout: str) -> None:
    """Shares a bucket through CUDA IPC. Each sampler rank reads it from the learner rank on the same GPU."""
    torch.cuda.synchronize()
    handles: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(handles, (get_physical_gpu_id(), pickle.dumps(reduce_tensor(bucket))))
    ray.get(_tell(trainer, "receive_shared", layout, dict(handles)))
    torch.distributed.barrier()


def send(trainer: Any, exporter: Exporter, version: int) -> int:
    """Runs one weight sync and returns the bytes sent. Every rank of OpenRLHF's `ActorPPOTrainer` must call it."""
    torch.cuda.empty_cache()
    device, size = torch.device(torch.cuda.current_device()), 0
    stream = exporter(_Gathered(trainer.actor.model.module), device, BUCKET_BYTES, version)
    for bucket, layout in buckets.pack(stream, BUCKET_BYTES):
        (_share if trainer.use_cuda_ipc else _broadcast)(trainer, bucket, layout)
        size += len(bucket)
    ray.get(_tell(trainer, "finish_sync"))
    if trainer.args.vllm.enable_prefix_caching and torch.distributed.get_rank() == 0:
        ray.get([engine.reset_prefix_cache.remote() for engine in trainer.vllm_engines])
    torch.cuda.empty_cache()
    torch.distributed.barrier()
    return size
