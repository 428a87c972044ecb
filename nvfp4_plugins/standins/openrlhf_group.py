"""Replaces NCCL with Gloo in the group between OpenRLHF's first learner rank and its samplers."""

from datetime import timedelta
from typing import Any

import torch
from openrlhf.utils import distributed_util
from torch import Tensor, distributed


class _Group:
    def __init__(self, host: str, port: int, rank: int, size: int, device: object) -> None:
        store = distributed.TCPStore(host, port, size, rank == 0)
        self._group: Any = distributed.ProcessGroupGloo(store, rank, size, timedelta(minutes=30))

    def broadcast(self, tensor: Tensor, src: int, stream: None) -> None:
        self._group.broadcast(tensor, src).wait()


distributed_util.stateless_init_process_group = _Group
torch.cuda.current_stream = lambda device=None: None  # type: ignore[assignment, return-value]
