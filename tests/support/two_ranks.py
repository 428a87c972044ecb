"""What each rank of test_two_ranks runs. Spawned processes must be able to import it."""

import copy
import functools
import math

import pytest
import torch
from helpers import same_bits
from samplers import Holder
from tiny import tiny_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.errors import SyncError
from nvfp4_plugins.models import strict
from nvfp4_plugins.sync.sender import Sender


def send_own_experts(whole, model, spec, rank):
    """Each learner rank feeds the sampler rank whose experts the other one holds."""
    sender, holder = Sender(whole, spec, (1 - rank, 2)), Holder(whole, spec, 1 - rank, 2)
    send = functools.partial(sender, model.state_dict(), torch.device("cpu"), 5000, 1)
    holder.take(send())
    torch.distributed.all_gather_object(reports := [None] * 2, sender.statistics)
    assert holder.holds(whole) and reports[0] == reports[1]
    # Only one of the two streams has this expert.
    model.model.layers[-1].mlp.experts.down_proj.data.to_local()[0] *= math.nan if rank == 0 else 1
    with pytest.raises(SyncError, match="down_proj holds a NaN"):
        list(send())


def train_and_export(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    settings = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    # Five experts shard unevenly, and one leaves a rank empty.
    for family, preset, experts in (
        ("gpt_oss", "default", 5),
        ("deepseek_v3", "default", 5),
        ("qwen3_moe", "miles", 1),
    ):
        torch.manual_seed(0)
        spec = ExecutionSpec.preset(preset, alignment="strict", bf16_last_layers=0.5 * (family != "deepseek_v3"))
        count = {"gpt_oss": "num_local_experts", "deepseek_v3": "n_routed_experts"}.get(family, "num_experts")
        whole = convert(
            tiny_model(family, torch.float32, num_experts_per_tok=min(2, experts), **{count: experts}), spec
        )
        model, ids = copy.deepcopy(whole), torch.randint(331, (2, 4, 16))[rank]
        sender, before = Sender(model, spec), copy.deepcopy(whole.state_dict())
        for module in (*model.model.layers, model.lm_head, model):
            fully_shard(module, **settings)
        assert strict.is_installed(model) and same_bits(model(ids).logits, whole(ids).logits)
        model(ids, labels=ids).loss.backward()
        torch.optim.Adam(model.parameters(), 1e-3).step()

        whole.load_state_dict({name: tensor.full_tensor() for name, tensor in model.named_parameters()}, strict=False)
        if experts > 1:
            assert [name for name, tensor in whole.named_parameters() if same_bits(tensor, before[name])] == []
        sharded, single = (dict(sender(m.state_dict(), torch.device("cpu"), 5000, 1)) for m in (model, whole))
        assert list(sharded) == list(single) and all(same_bits(sharded[name], single[name]) for name in single)
        if experts > 1:
            send_own_experts(whole, model, spec, rank)
    torch.distributed.destroy_process_group()
