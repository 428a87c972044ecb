"""What each rank of tests/nccl/test_fsdp.py runs."""

import copy
import os
from types import MethodType

import torch
from helpers import DEVICE, same_bits
from one_gpu import join
from tiny import tiny_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.models import strict
from nvfp4_plugins.sync.sender import Sender


def _log_probs(model, ids):
    return strict.score(model, ids[:, 1:], 0.7, input_ids=ids[:, :-1])[0]


@torch.no_grad()
def _agreement(sharded, whole, ids, sender):
    """Whether the log-probabilities have equal bits, and whether the sync's streams have."""
    ours, theirs = (dict(sender(model.state_dict(), DEVICE, 5000, 1)) for model in (sharded, whole))
    streams = list(ours) == list(theirs) and all(same_bits(ours[name], theirs[name]) for name in theirs)
    return same_bits(sharded.log_probs(ids), _log_probs(whole, ids)), streams


def train_and_compare(rank, port, finished):
    join(rank, 2, port)
    torch.manual_seed(0)
    # Five experts shard unevenly. One layer is packed and one stays BF16.
    spec = ExecutionSpec(alignment="strict", bf16_last_layers=0.5)
    whole = convert(tiny_model(dtype=torch.float32, device=DEVICE, num_experts=5), spec)
    sharded, ids = copy.deepcopy(whole), torch.randint(331, (2, 4, 70))[rank].to(DEVICE)
    sender = Sender(whole, spec)
    mesh, precision = init_device_mesh(DEVICE.type, (2,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
    sharded.log_probs = MethodType(_log_probs, sharded)
    register_fsdp_forward_method(sharded, "log_probs")
    assert _agreement(sharded, whole, ids, sender) == (True, True)

    sharded.log_probs(ids).mean().backward()
    torch.optim.Adam(sharded.parameters(), 1e-3).step()
    assert _agreement(sharded, whole, ids, sender) == (False, False)
    whole.load_state_dict({name: tensor.full_tensor() for name, tensor in sharded.state_dict().items()})
    assert _agreement(sharded, whole, ids, sender) == (True, True)

    # The control: both ranks notice a change in the second rank's experts alone.
    if rank == 1:
        sharded.state_dict()["model.layers.0.mlp.experts.down_proj"].to_local().neg_()
    assert _agreement(sharded, whole, ids, sender) == (False, False)
    # Not a collective, which could still be running on one rank when the other has gone.
    finished.wait()
    os._exit(0)  # NCCL's shutdown waits for the other rank's
