"""The exchange between ranks that attend to different tokens: its bits and its bytes. The ranks are threads."""

import pytest
import torch
from helpers import DEVICE, GPU, layer_weights, routed, same_bits
from learning import stream
from paged import Paged
from threads import on_groups, on_ranks
from tiny import tiny_model

from nvfp4_plugins import ExecutionSpec, convert, pack_experts
from nvfp4_plugins.ops.experts import PackedExperts
from nvfp4_plugins.samplers.exchange import Exchange
from nvfp4_plugins.samplers.experts import StoredExperts
from nvfp4_plugins.samplers.strict import StrictModel
from nvfp4_plugins.samplers.weights import connect

SPEC = ExecutionSpec(alignment="strict", bf16_last_layers=0.5)
SPECS = [SPEC, SPEC.replace(four_over_six=True), ExecutionSpec.preset("w4a16"), SPEC.unquantized()]
SPECS += [] if GPU else [ExecutionSpec(router_weight="before_fc2", swiglu_cast="after")]


def layer(shape, spec, everyone, peers, capacity=None):
    exchange = Exchange(everyone, peers)
    exchange.capacity = capacity
    with DEVICE:
        return StoredExperts(0, shape, spec, exchange=exchange)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("capacity", [None, 34])
@pytest.mark.parametrize(("size", "peers"), [(2, 1), (3, 1), (4, 2)])
def test_the_layer_has_the_bits_of_one_rank(spec, capacity, size, peers):
    weights, batches = layer_weights(10, 80, 64), [routed(tokens, 80, 10, 4) for tokens in (33, 1, 2)]
    batches[0][1][3, 1] = batches[2][1][:] = -1
    # In the second round all tokens choose the first experts, so that the last rank gets none.
    rounds = [batches, [(x, index.argsort(1), p) for x, index, p in batches]]
    whole = pack_experts(*weights, spec)

    def run(everyone, own):
        experts = layer(weights[1].shape, spec, everyone, own, capacity)
        for projection, weight in zip(("gate_up_proj", "down_proj"), weights):
            for expert, matrix in enumerate(weight):
                experts.nvfp4_store.load(expert, projection, matrix)
        store, (x, index, p) = experts.nvfp4_store, batches[0]
        outputs = [experts(*inputs[everyone.rank // peers]) for inputs in rounds]
        return outputs, store.packed()(x, index - store.held.start, p)

    outputs, partial_sums = zip(*on_groups(size, peers, run))
    for rank, got in enumerate(outputs):
        assert all(same_bits(one, whole(*inputs[rank // peers])) for one, inputs in zip(got, rounds))
    assert not same_bits(sum(partial_sums), outputs[0][0])  # the control: as the engines add


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen2_moe", {}), ("qwen3_5_moe", {}), ("gpt_oss", {}), ("deepseek_v3", {"num_hidden_layers": 3})],
)
def test_the_strict_model(family, changes):
    """With two ranks of two, padding, a shared expert, delta nets, biases and a dense layer."""
    model = convert(tiny_model(family, device=DEVICE, vocab_size=336, **changes), SPEC)
    ids, packed = [torch.randint(336, (1, n), device=DEVICE) for n in (21, 1)], list(stream(model, max_bytes=5000))

    def logits(everyone, peers):
        with DEVICE:
            shard = StrictModel(model.config, SPEC, peers, Exchange(everyone, peers))
        connect(shard, peers, None).load(packed)
        own = ids[everyone.rank // 2]
        return Paged(shard, own).logits([(0, 0, own.shape[1])], padding=2)

    for rank, got in enumerate(on_groups(4, 2, logits)):
        assert same_bits(got, model(ids[rank // 2], use_cache=False).logits[0])


WIDTH, EXPERTS, TOP_K, TOKENS = 2048, 128, 8, 64
"""Qwen3-30B-A3B's, and each rank's tokens. No byte depends on the experts' inner size."""


def zeros(store, index, *rest):
    return torch.zeros(*index.shape, WIDTH, dtype=torch.bfloat16, device=DEVICE)


def bytes_per_token(size, spec, capacity, monkeypatch):
    """Returns the bytes that leave a rank per token and layer: ours as counted, and those of stock's three ways.

    Stock's are derived from the same routes, for BF16 activations and without ids or routing weights.
    """
    monkeypatch.setattr("nvfp4_plugins.samplers.exchange._run", zeros)
    batches = [routed(TOKENS, WIDTH, EXPERTS, TOP_K) for _ in range(size)]

    def run(everyone, peers):
        layer((EXPERTS, WIDTH, 16), spec, everyone, peers, capacity)(*batches[everyone.rank])
        return everyone._group.sent

    owners = torch.stack([index // (EXPERTS // size) for _, index, _ in batches]).cpu()
    ranks = torch.arange(size)
    remote = (owners[..., None] == ranks) & (ranks[:, None, None, None] != ranks)
    there_and_back = 2 * 2 * WIDTH
    stock = {
        "by expert": remote.sum().item() / (size * TOKENS) * there_and_back,  # as deepep_low_latency
        "by rank": remote.any(2).sum().item() / (size * TOKENS) * there_and_back,  # as deepep_high_throughput
        "to all": (size - 1) * there_and_back,  # as allgather_reducescatter
    }
    return sum(on_groups(size, 1, run)) / (size * TOKENS), stock


@pytest.mark.parametrize("size", [2, 4, 8, 16])
@pytest.mark.parametrize("preset", ["default", "w4a16"])
def test_the_bytes_between_ranks(size, preset, monkeypatch):
    ours, stock = bytes_per_token(size, ExecutionSpec.preset(preset), None, monkeypatch)
    print(f"{size} ranks, {preset}: {ours:.0f} bytes against", {way: round(n) for way, n in stock.items()})
    assert stock["by expert"] / 3 < ours <= stock["by expert"]
    # The other two ways sum a rank's outputs before they return, which saves the most where a rank has many of them.
    assert (ours <= 1.5 * min(stock.values())) == (preset == "default" or size >= 8)


def test_two_ranks_move_as_few_bytes_with_fixed_shapes(monkeypatch):
    ours, stock = bytes_per_token(2, SPEC, TOKENS, monkeypatch)
    assert ours == WIDTH * 9 // 16 + 4 + 4 * TOP_K + 4 * WIDTH + 2 * WIDTH / 2 < 1.5 * min(stock.values())


@pytest.mark.parametrize("size", [4, 8])
def test_fixed_shapes_leave_room_for_every_output_on_every_rank(size, monkeypatch):
    ours, stock = bytes_per_token(size, SPEC, TOKENS, monkeypatch)
    assert ours == (size - 1) * (WIDTH * 9 // 16 + 4 + 4 * TOP_K + 2 * WIDTH * TOP_K) < 4.2 * stock["to all"]


@pytest.mark.parametrize(("size", "ratio"), [(2, 1.5), (4, 1.62), (8, 1.10)])
def test_tensor_parallel_ranks_exchange_a_large_batch_sparsely(size, ratio, monkeypatch):
    """`ratio` is to the bytes of an engine's all-reduce. Our own all-reduce has 8. Two ranks pass a running sum."""
    monkeypatch.setattr("nvfp4_plugins.ranks.LARGEST_ALL_REDUCE", 0)
    monkeypatch.setattr(PackedExperts, "by_slot", lambda experts, hidden, index, weights: zeros(None, index))
    monkeypatch.setattr("nvfp4_plugins.samplers.exchange._run", zeros)
    # The bytes depend on the routes, and a GPU would draw other ones.
    batch = [part.to(DEVICE) for part in routed(size * TOKENS, WIDTH, EXPERTS, TOP_K, "cpu")]

    def run(ranks):
        with DEVICE:
            StoredExperts(0, (EXPERTS, WIDTH, 16), SPEC, ranks)(*batch)
        return ranks._group.sent

    stock = 2 * (size - 1) * batch[0].nbytes
    assert sum(on_ranks(size, run)) / stock == pytest.approx(ratio, rel=0.03)
