"""Our stream through verl's own bucket sender and receiver."""

import asyncio
import tempfile
import threading

import pytest
import torch
from samplers import Holder
from tiny import tiny_model
from verl.workers.rollout.vllm_rollout import bucketed_weight_transfer as transport

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.errors import SyncError
from nvfp4_plugins.sync.sender import Sender

CPU, SPEC = torch.device("cpu"), ExecutionSpec(alignment="experts", bf16_last_layers=0.5)


@pytest.fixture
def carry(monkeypatch):
    from nvfp4_plugins.standins.verl_platform import Platform

    monkeypatch.setattr(transport, "get_torch_device", lambda: Platform.device_module)
    monkeypatch.setattr(transport, "is_support_ipc", lambda: False)

    def run(stream, holder):
        """Through buckets of 1 MiB. Returns their number."""
        buckets = []
        with tempfile.TemporaryDirectory() as folder:
            sender = transport.BucketedWeightSender(f"ipc://{folder}/socket", 1, use_shm=True)
            sending = threading.Thread(target=asyncio.run, args=[sender.async_send_weights(stream)], daemon=True)
            sending.start()
            transport.BucketedWeightReceiver(f"ipc://{folder}/socket", CPU, use_shm=True).receive_weights(
                lambda tensors, last: buckets.append(holder.receiver.receive(tensors))
            )
            sending.join(60)
            assert not sending.is_alive()
        holder.receiver.finish()
        return len(buckets)

    return run


def test_layers_larger_than_a_bucket_and_headers_of_odd_length(carry):
    model = tiny_model(hidden_size=256, moe_intermediate_size=256, num_experts=24)
    holder, sender = Holder(model, SPEC), Sender(model, SPEC)
    for version in (1, 10):  # one digit more, so one of the two headers has an odd length
        assert carry(sender(model.state_dict(), CPU, 1 << 20, version), holder) > 10
        assert holder.holds(model)


def test_an_error_in_the_first_bucket_does_not_leave_the_sender_waiting(carry):
    model = tiny_model(hidden_size=256, moe_intermediate_size=256, num_experts=24)
    stream = Sender(model, SPEC.replace(backward="original"))(model.state_dict(), CPU, 1 << 20, 1)
    with pytest.raises(SyncError, match="different fingerprints"):
        carry(stream, Holder(model, SPEC))


def test_the_stream_survives_the_chunks_of_the_nccl_and_nixl_engines():
    """They lay chunks back to back, and view each in place. The model has an FP32 buffer and an odd BF16 size."""
    from verl.checkpoint_engine.base import merge_weight_chunks, split_weight_chunks

    model = tiny_model("glm4_moe", n_routed_experts=5, num_hidden_layers=4)
    model.model.layers[1].mlp.gate.e_score_correction_bias = torch.rand(5)
    model.model.norm.weight.data = torch.ones(63)
    holder, size = Holder(model, SPEC), 20_000

    async def in_buckets():
        bucket, used = torch.empty(size, dtype=torch.uint8), 0
        async for meta, chunk in split_weight_chunks(Sender(model, SPEC)(model.state_dict(), CPU, size, 1), size):
            used = 0 if used + len(chunk) > size else used
            yield meta, bucket[used : (used := used + len(chunk))].copy_(chunk)

    async def receive():
        async for item in merge_weight_chunks(in_buckets(), size):
            holder.receiver.receive([item])

    asyncio.run(receive())
    holder.receiver.finish()
    assert holder.holds(model)
