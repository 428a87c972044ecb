import random
import re
import weakref

import pytest
import torch
from helpers import DEVICE, routed, same_bits
from samplers import Holder
from tiny import tiny_model
from torch.overrides import TorchFunctionMode

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.errors import SettingError, SyncError
from nvfp4_plugins.sync import buckets, wire
from nvfp4_plugins.sync.sender import Sender

SPEC = ExecutionSpec(alignment="strict", bf16_last_layers=0.5)
CODES, NORM = "nvfp4.layers.0.gate_up_proj.codes.0-6", "model.norm.weight"


def stream(model, spec=SPEC, max_bytes=1 << 30, version=1):
    sender = Sender(model, spec)
    return [(name, t.clone()) for name, t in sender(model.state_dict(), torch.device("cpu"), max_bytes, version)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("inner", [32, 64, 48], ids=["square gate_up", "square down", "all different"])
def test_tiny_shuffled_recycled_buckets_rewrite_every_byte(inner, seed):
    model, chance = tiny_model(dtype=torch.float32, moe_intermediate_size=inner), random.Random(seed)
    holder, tensors = Holder(model, SPEC), stream(model, max_bytes=9000)
    assert max(tensor.nbytes for name, tensor in tensors if ".codes." in name) <= 9000
    parts = [part for store in holder.stores.values() for part in store.parts().values()]
    addresses = [part.data.view(torch.uint8).fill_(0x7F).data_ptr() for part in parts]
    tensors = [*chance.sample(tensors[1:], len(tensors) - 1), tensors[0]]  # the header goes first
    while tensors:
        bucket = [tensors.pop() for _ in range(min(len(tensors), chance.randint(1, 4)))]
        holder.receiver.receive(bucket)
        for _, tensor in bucket:
            tensor.view(torch.uint8).fill_(0xAB)
    holder.receiver.finish()
    assert holder.holds(model) and addresses == [part.data_ptr() for part in parts]


def test_the_bytes_sent_after_a_step_on_fp32_masters_are_the_forward_passs():
    model, ids = convert(tiny_model(dtype=torch.float32), SPEC), torch.randint(331, (4, 32))
    sender, holder, inputs = Sender(model, SPEC), Holder(model, SPEC), routed(16, 64, 6, 2)
    for version, (lr, changed) in enumerate([(1e-3, 1), (1e-3, 1), (0, 0)], 1):
        model(ids, labels=ids).loss.backward()
        torch.optim.Adam(model.parameters(), lr).step()
        assert same_bits(holder.stores[0].packed()(*inputs), model.model.layers[0].mlp.experts(*inputs)) == (lr == 0)
        with pytest.raises(SyncError, match="a sync was skipped"):
            holder.receiver.require(version)
        holder.take(sender(model.state_dict(), torch.device("cpu"), 1 << 30, version))
        holder.receiver.require(version)
        assert same_bits(holder.stores[0].packed()(*inputs), model.model.layers[0].mlp.experts(*inputs))
        assert sender.statistics["changed_fraction"] == changed


def test_a_doubled_weight_changes_the_outer_scale_alone_and_doubles_the_output():
    model, inputs = tiny_model(), routed(8, 64, 6, 2)
    holder = Holder(model, SPEC)
    holder.take(before := stream(model))
    want = 2 * holder.stores[0].packed()(*inputs)
    model.model.layers[0].mlp.experts.down_proj.data *= 2
    holder.take(after := stream(model))
    changed = [name for (name, a), (_, b) in zip(before[:-1], after) if not same_bits(a, b)]
    assert changed == ["nvfp4.layers.0.down_proj.outer_scale.0-6"]
    assert same_bits(holder.stores[0].packed()(*inputs), want)


def test_tensors_and_loader_calls_do_not_grow_with_the_experts():
    counts = set()
    for experts in (2, 16):
        model, spec = tiny_model(num_experts=experts, hidden_size=512, moe_intermediate_size=512), ExecutionSpec()
        holder, tensors = Holder(model, spec), stream(model, spec)
        holder.take(tensors)
        holder.calls = 0
        holder.take(tensors)
        counts.add((len(tensors), holder.calls))
        packed = sum(tensor.nbytes for name, tensor in tensors if wire.Piece.parse(name))
        assert packed / (2 * 2 * experts * 3 * 512 * 512) == pytest.approx(4.5 / 16, rel=0.02)
    assert counts == {(21 + 2 * 6 + 2, 1)}


def test_buffers_keep_fp32_and_a_tied_head_goes_once():
    model, spec = tiny_model("deepseek_v3", torch.float32, tie_word_embeddings=True), ExecutionSpec(alignment="experts")
    dtypes = {name: tensor.dtype for name, tensor in stream(model, spec)}
    assert dtypes["model.layers.1.mlp.gate.e_score_correction_bias"] == torch.float32
    assert dtypes["model.embed_tokens.weight"] == torch.bfloat16 and "lm_head.weight" not in dtypes


def without(name):
    return lambda tensors: [pair for pair in tensors if pair[0] != name]


def never_sent(name):
    """Missing from the learner's own list too."""
    return lambda tensors: edited(wire.CHECKSUMS, lambda sums: sums.pop(name))(without(name)(tensors))


def changed(name, change):
    return lambda tensors: [(other, change(tensor) if other == name else tensor) for other, tensor in tensors]


def edited(name, edit):
    def change(tensor):
        edit(message := wire.decode(tensor))
        return wire.encode(message, tensor.device)

    return changed(name, change)


def flip(tensor):
    tensor.view(-1).view(torch.uint8)[5] ^= 1
    return tensor


def negate_every_fourth(tensor):
    tensor.view(-1)[3::4] *= -1
    return tensor


FAULTS = [
    (without(CODES), f"lacks {CODES}"),
    (without(NORM), f"lacks {NORM}"),
    (without(wire.HEADER), "lacks nvfp4.header"),
    (without(wire.CHECKSUMS), "lacks nvfp4.checksums"),
    (never_sent(CODES), "lack gate_proj of expert 0 in layer 0"),
    (never_sent(NORM), f"the weights lack {NORM}"),
    (lambda tensors: [*tensors, tensors[3]], "arrived twice"),
    (lambda tensors: [*tensors, tensors[0]], "lacks nvfp4.checksums, its last"),
    (changed(NORM, lambda tensor: tensor.view(torch.float16)), f"{NORM} is torch.float16"),
    (changed(NORM, lambda tensor: tensor.view(2, -1)), f"{NORM} is of shape"),
    (changed(NORM, negate_every_fourth), "wrong checksum: the transport"),
    (lambda tensors: [*tensors, ("model.nrom.weight", torch.ones(3))], "does not know the tensor model.nrom"),
    (
        lambda tensors: [*tensors, (CODES.replace(".0.", ".10."), torch.ones(3))],
        "does not know the tensor nvfp4.layers.10",
    ),
    (lambda tensors: [*tensors, (CODES[:-1] + "1", dict(tensors)[CODES][:1])], "the learner did not send it"),
    (changed(CODES, flip), f"{CODES} has a wrong checksum"),
    (changed(NORM, flip), f"{NORM} has a wrong checksum"),
    (changed(CODES, lambda tensor: tensor.roll(1, 0)), "wrong checksum"),
    (changed(CODES, torch.Tensor.bfloat16), "is torch.bfloat16"),
    (edited(wire.HEADER, lambda header: header.update(format=1)), "wire format 1"),
    (edited(wire.HEADER, lambda header: header["layers"].pop()), r"disagree on layers \[1\]"),
    (edited(wire.HEADER, lambda header: header["platform"].update({"kernel path": "triton"})), "same kernel path"),
    (edited(wire.HEADER, lambda header: header["platform"].update({"FP4 tensor cores": "used"})), "tensor_cores=16bit"),
]


@pytest.mark.parametrize(("fault", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_broken_sync_raises_and_the_next_one_heals(fault, message):
    model = tiny_model()
    holder = Holder(model, SPEC)
    holder.take(stream(model))
    holder.receiver.receive(fault(stream(model, version=2)))
    with pytest.raises(SyncError, match=message):
        holder.receiver.finish()
    assert holder.receiver.version is None and re.search(message, holder.receiver.problem())
    holder.take(stream(model, version=3))
    assert holder.holds(model)


def test_a_whole_stream_is_taken_after_one_that_was_cut_anywhere():
    model = tiny_model()
    holder, old, new = Holder(model, SPEC), stream(tiny_model()), stream(model, version=2)
    for cut in range(1, len(old), 3):
        holder.receiver.receive(old[:cut])
        holder.take(new)
        assert holder.receiver.version == 2 and holder.holds(model)


def test_neither_side_waits_for_the_gpu_once_per_tensor():
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("item", "tolist", "cpu", "__bool__", "__int__", "__float__")
            return function(*args, **(kwargs or {}))

    counts = set()
    for layers in (2, 4):
        # Without packing, as the CPU's reference quantizer reads values that the kernel does not.
        model, spec = tiny_model(num_hidden_layers=layers), ExecutionSpec().unquantized()
        holder, sender, state = Holder(model, spec), Sender(model, spec), model.state_dict()
        with Reads() as reads:
            holder.take(sender(state, DEVICE, 1 << 30, 1))
            holder.take(state.items())
        counts.add(reads.count)
    assert len(counts) == 1 and 0 < min(counts) < 10


def test_a_learners_own_head_under_a_tied_config_is_refused():
    model = tiny_model(tie_word_embeddings=True)
    sender = Sender(model, SPEC)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    with pytest.raises(SettingError, match="set tie_word_embeddings to false"):
        Sender(model, SPEC)
    with pytest.raises(SyncError, match="set tie_word_embeddings to false"):
        list(sender(model.state_dict(), torch.device("cpu"), 1 << 30, 1))
    model.config.tie_word_embeddings = False
    holder = Holder(model, SPEC)
    holder.take(stream(model))
    assert holder.holds(model) and "lm_head.weight" in holder.dense


def test_another_fingerprint_is_refused_before_anything_is_written():
    model = tiny_model()
    holder = Holder(model, SPEC)
    holder.take(stream(model))
    with pytest.raises(SyncError, match="four_over_six=True against False"):
        holder.take(stream(tiny_model(), SPEC.replace(four_over_six=True)))
    assert holder.holds(model)


@pytest.mark.parametrize(
    "name", ["model.layers.0.mlp.experts.down_proj", "model.layers.1.mlp.experts.gate_up_proj", NORM]
)
@pytest.mark.parametrize("bad", [float("nan"), -float("inf")])
def test_a_non_finite_weight_stops_the_sync_by_name(name, bad):
    model = tiny_model()
    model.get_parameter(name).data.view(-1)[7] = bad
    with pytest.raises(SyncError, match=f"{name} holds a NaN"):
        stream(model)


def test_the_sender_holds_one_packed_weight_at_a_time():
    model, alive, most = tiny_model(num_hidden_layers=6), weakref.WeakSet(), 0
    for name, tensor in Sender(model, ExecutionSpec())(model.state_dict(), torch.device("cpu"), 5000, 1):
        if ".codes." in name:
            alive.add(tensor.untyped_storage())
            most = max(most, len(alive))
    assert most == 1


@pytest.mark.parametrize("max_bytes", [1, 700, 20_000, 1 << 30])
def test_buckets_keep_every_tensor_and_their_bound(max_bytes):
    kinds = torch.uint8, torch.bfloat16, torch.float32
    tensors = [(f"t{i}", torch.rand(int(torch.randint(1, 99, ())), 3).mul(200).to(kinds[i % 3])) for i in range(40)]
    packed = [(len(bucket), buckets.unpack(bucket, layout)) for bucket, layout in buckets.pack(tensors, max_bytes)]
    assert all(size < max_bytes + 16 or len(views) == 1 for size, views in packed)
    arrived = [item for _, views in packed for item in views]
    assert [name for name, _ in arrived] == [name for name, _ in tensors]
    assert all(same_bits(got, want) for (_, got), (_, want) in zip(arrived, tensors))
