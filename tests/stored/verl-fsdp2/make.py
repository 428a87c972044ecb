"""Wrote the files beside it, with torch 2.11. See ../README.md."""

import json
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

Path("fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": 4}) + "\n")
for rank in range(4):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
    layer = torch.nn.Linear(2, 5, bias=False)
    layer.weight.data = torch.arange(10.0).view(5, 2)
    fully_shard(layer, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp")))
    torch.save(layer.state_dict(), f"model_world_size_4_rank_{rank}.pt")
    torch.distributed.destroy_process_group()
