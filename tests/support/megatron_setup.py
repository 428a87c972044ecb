"""Import this before Megatron. It sets up the stand-ins, and runs functions on several ranks."""

import contextlib
import datetime
import faulthandler
import gc
import json
import os
import traceback

import megatron_without_te  # noqa: F401
import torch
from helpers import GPU
from one_gpu import own_machine

from nvfp4_plugins.standins.environment import VERL_MODULE, VERL_ON_CPU

# Megatron would compile its small fusions, which takes longer than these tests.
os.environ["TORCHDYNAMO_DISABLE"] = "1"
if not GPU:
    import megatron_on_cpu  # noqa: F401

    os.environ.update(VERL_ON_CPU)
    os.environ.setdefault("VERL_USE_EXTERNAL_MODULES", VERL_MODULE)

_inherited = []
LIMIT = datetime.timedelta(minutes=5)
STAND_INS = "megatron_without_te" + ",megatron_on_cpu" * (not GPU)
_OVERRIDE = "++actor_rollout_ref.actor.megatron.override_transformer_config"
_FUSIONS = "moe_grouped_gemm moe_permute_fusion masked_softmax_fusion persist_layer_norm apply_rope_fusion"
WITHOUT_TE = [
    f"{_OVERRIDE}.transformer_layer_spec={{_target_:megatron_layers.layer_spec,_partial_:true}}",
    *(f"{_OVERRIDE}.{name}=False" for name in (*_FUSIONS.split(), "gradient_accumulation_fusion")),
]
"""verl's settings for layers without Transformer Engine."""


def backend(size, nccl=False):
    """NCCL takes several ranks on one GPU only in the way of `one_gpu`."""
    return "cpu:gloo,cuda:nccl" if GPU and (size == 1 or nccl) else "gloo"


def _rank(rank, size, folder, function, cases, nccl):
    from megatron.core import parallel_state

    faulthandler.enable()
    # An earlier test's groups may survive a fork, but their threads do not. Freeing such a group would wait for ever.
    _inherited.extend(vars(parallel_state).values())
    gc.freeze()
    if nccl:
        own_machine(f"{folder.name}-{rank}")
    elif GPU and size > 1:
        from megatron.core.distributed import param_and_grad_buffer

        # One collective at a time, as gloo's coalesced ones take no tensors of a GPU.
        param_and_grad_buffer._coalescing_manager = lambda *group, **options: contextlib.nullcontext()
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    os.environ.update(address, RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
    torch.distributed.init_process_group(backend(size, nccl), f"file://{folder}/store", LIMIT, size, rank)
    for name, arguments in cases.items():
        (folder / f"{name}.{rank}.json").write_text(json.dumps(function(folder, name, *arguments)))
    torch.distributed.destroy_process_group()


def on_ranks(size, folder, function, cases, nccl=False):
    """Calls `function(folder, name, *arguments)` for each case. Returns a getter of a case's results by rank."""
    failure = None
    try:
        start = "spawn" if GPU else "fork"  # which saves each rank half a minute of imports
        torch.multiprocessing.start_processes(_rank, (size, folder, function, cases, nccl), size, start_method=start)
    except Exception:
        failure = traceback.format_exc()

    def results(name):
        paths = [folder / f"{name}.{rank}.json" for rank in range(size)]
        assert all(path.exists() for path in paths), failure
        return [json.loads(path.read_text()) for path in paths]

    return results


def selected(request, cases):
    """Those cases that a selected test of this module takes as its `layout`."""
    items = (item for item in request.session.items if item.module is request.module and hasattr(item, "callspec"))
    names = {item.callspec.params.get("layout") for item in items}
    return {name: case for name, case in cases.items() if name in names}
