"""OpenRLHF's broadcast from a learner to both ranks of vLLM: three NCCL ranks.

The sender, the worker extension and OpenRLHF's group are the real ones. Ray would not place them on one GPU, so
pipes carry its calls.
"""

from types import SimpleNamespace

import torch
from engines import sample
from helpers import GPU
from learning import gaps, learner, optimizer_step, prompts
from one_gpu import free_port, join
from one_gpu_vllm import call_worker, reset_prefix_cache, two_ranks
from openrlhf_standins import OPENRLHF_PACKAGES

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.sync.sender import Sender

SPEC = ExecutionSpec(alignment="strict", bf16_last_layers=0.5)
EXTENSION = "nvfp4_plugins.learners.openrlhf.extension.WorkerExtension"


def trainer_with(model, ranks):
    """What `send` reads of OpenRLHF's trainer, with the group set up as that sets it up."""
    from openrlhf.utils.distributed_util import stateless_init_process_group

    port = free_port()
    joined = ranks.begin(call_worker, "init_process_group", "127.0.0.1", port, 1, 3, "openrlhf")
    group = stateless_init_process_group("127.0.0.1", port, 0, 3, torch.cuda.current_device())
    joined()
    engine = SimpleNamespace(
        collective_rpc=SimpleNamespace(remote=lambda *call: ranks.begin(call_worker, *call)),
        reset_prefix_cache=SimpleNamespace(remote=lambda: ranks.begin(reset_prefix_cache)),
    )
    return SimpleNamespace(
        actor=SimpleNamespace(model=SimpleNamespace(module=model)),
        args=SimpleNamespace(vllm=SimpleNamespace(sync_with_ray=False, enable_prefix_caching=True)),
        use_cuda_ipc=False,
        vllm_engines=[engine],
        _model_update_group=group,
    )


def test_the_broadcast_gives_both_ranks_the_learners_bits(tmp_path, monkeypatch):
    model = learner(tmp_path, SPEC, vocab_size=332)
    with two_ranks(tmp_path, worker_extension_cls=EXTENSION) as ranks:
        if not GPU:
            monkeypatch.syspath_prepend(OPENRLHF_PACKAGES)
            import openrlhf_unbuilt  # noqa: F401
        from nvfp4_plugins.learners.openrlhf import sync

        monkeypatch.setattr(sync, "ray", SimpleNamespace(get=lambda calls: [wait() for wait in calls]))
        monkeypatch.setattr(sync, "BUCKET_BYTES", 50_000)
        join(0, 1, free_port())
        ranks(call_worker, "load_plugins", '{"nvfp4": {}}')  # this also waits for the engine
        trainer, sender = trainer_with(model, ranks), Sender(model, SPEC)
        for version in (1, 2):
            optimizer_step(model, lr=0.02)
            assert gaps(model, ranks(sample, prompts())).mean() > 0.01
            assert sync.send(trainer, sender, version) > 3 * sync.BUCKET_BYTES
            ranks(call_worker, "require_weight_version", version)
            assert gaps(model, ranks(sample, prompts())).max() == 0
