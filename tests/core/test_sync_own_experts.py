"""A stream that is meant for one rank of a sampler, and so has only that rank's experts."""

import pytest
import torch
from helpers import same_bits
from samplers import Holder
from tiny import tiny_model

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.errors import SyncError
from nvfp4_plugins.sync import wire
from nvfp4_plugins.sync.sender import Sender

SPEC = ExecutionSpec(alignment="strict", bf16_last_layers=0.5)


def stream(model, destination=None, max_bytes=1 << 30):
    return dict(Sender(model, SPEC, destination)(model.state_dict(), torch.device("cpu"), max_bytes, 1))


def expert_bytes(tensors):
    return sum(tensor.nbytes for name, tensor in tensors.items() if wire.Piece.parse(name))


@pytest.mark.parametrize("max_bytes", [9000, 1 << 30])
@pytest.mark.parametrize("shares", [[3, 3], [2, 2, 1, 1], [1] * 6])
def test_a_rank_gets_its_share_of_the_bytes_and_holds_what_a_whole_stream_gives_it(shares, max_bytes):
    model = tiny_model()
    whole = stream(model, None, max_bytes)
    for rank, experts in enumerate(shares):
        own = stream(model, (rank, len(shares)), max_bytes)
        assert 6 * expert_bytes(own) == experts * expert_bytes(whole)
        holders = [Holder(model, SPEC, rank, len(shares)) for _ in range(2)]
        for holder, tensors in zip(holders, (own, whole)):
            holder.take(tensors.items())
            assert holder.holds(model) and holder.receiver.version == 1
        for ours, theirs in zip(*(holder.stores.values() for holder in holders)):
            assert all(map(same_bits, ours.parts().values(), theirs.parts().values()))


def test_a_stream_for_any_rank_has_the_header_of_the_docs():
    header = wire.decode(stream(tiny_model())[wire.HEADER])
    assert list(header) == ["format", "version", "fingerprint", "spec", "layers", "platform"]


@pytest.mark.parametrize(("rank", "size"), [(0, 2), (1, 3), (0, 1)])
def test_another_ranks_stream_is_refused_before_anything_is_written(rank, size):
    model = tiny_model()
    holder = Holder(model, SPEC, rank, size)
    holder.take(stream(model).items())
    with pytest.raises(SyncError, match=f"experts of sampler rank 1 of 2 to rank {rank} of {size}"):
        holder.take(stream(tiny_model(), (1, 2)).items())
    assert holder.holds(model) and holder.receiver.problem()


def test_the_ranks_own_experts_must_be_whole_whatever_the_header_says():
    model, codes = tiny_model(), "nvfp4.layers.0.down_proj.codes.3-6"
    first, second = (stream(model, (rank, 2)) for rank in range(2))
    for tensors, message in (
        (first | {wire.HEADER: second[wire.HEADER]}, "lack gate_proj of expert 3 in layer 0"),
        (second | {wire.HEADER: stream(model)[wire.HEADER]}, "lack gate_proj of expert 0 in layer 0"),
        ({name: tensor for name, tensor in second.items() if name != codes}, f"lacks {codes}"),
        (second | {codes: second[codes].roll(1, 0)}, "wrong checksum"),
    ):
        with pytest.raises(SyncError, match=message):
            Holder(model, SPEC, 1, 2).take(tensors.items())


def test_a_checkpoint_that_follows_must_have_all_experts_again():
    model = tiny_model()
    holder = Holder(model, SPEC, 0, 2)
    holder.take(stream(model, (0, 2)).items())
    state = {name: tensor for name, tensor in model.state_dict().items() if ".experts." not in name}
    for layer, block in enumerate(model.model.layers):
        for expert in range(3):
            matrices = *block.mlp.experts.gate_up_proj[expert].chunk(2), block.mlp.experts.down_proj[expert]
            for name, matrix in zip(("gate", "up", "down"), matrices):
                state[f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight"] = matrix
    with pytest.raises(SyncError, match="lack gate_proj of expert 3"):
        holder.take(state.items())
