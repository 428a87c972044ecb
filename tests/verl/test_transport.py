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
