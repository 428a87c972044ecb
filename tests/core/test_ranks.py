"""No bit depends on the number of a sampler's ranks. On a GPU this runs the kernels, with the ranks on one GPU."""

from functools import partial

import pytest
import torch
from helpers import DEVICE, GPU, layer_weights, routed, same_bits
from learning import stream
from paged import Paged
from threads import on_ranks
from tiny import QWEN3_30B_WIDTHS, tiny_config, tiny_model

from nvfp4_plugins import ExecutionSpec, convert, pack_experts
from nvfp4_plugins.errors import SettingError, SyncError
from nvfp4_plugins.ranks import check_heads
from nvfp4_plugins.samplers.experts import StoredExperts
from nvfp4_plugins.samplers.strict import StrictModel
from nvfp4_plugins.samplers.weights import connect

SPEC = ExecutionSpec(alignment="strict", bf16_last_layers=0.5)
FOREIGN = [] if GPU else [ExecutionSpec(router_weight="before_fc2")]


def stored(weights, spec, ranks):
    with DEVICE:
        experts = StoredExperts(0, weights[1].shape, spec, ranks)
    for projection, weight in zip(("gate_up_proj", "down_proj"), weights):
        for expert, matrix in enumerate(weight):
            experts.nvfp4_store.load(expert, projection, matrix)
    return experts


@pytest.mark.parametrize("spec", [SPEC, SPEC.unquantized(), *FOREIGN])
@pytest.mark.parametrize("size", [2, 4])
def test_the_expert_layer(spec, size):
    weights, inputs = layer_weights(10, 128, 64), routed(33, 128, 10, 4)
    inputs[1][3, 1] = -1
    want = pack_experts(*weights, spec)(*inputs)
    assert all(same_bits(got, want) for got in on_ranks(size, lambda ranks: stored(weights, spec, ranks)(*inputs)))

    def as_engines_add(ranks):
        store = stored(weights, spec, ranks).nvfp4_store
        return store.packed()(inputs[0], inputs[1] - store.held.start, inputs[2])

    assert not same_bits(sum(on_ranks(size, as_engines_add)), want)


@pytest.mark.parametrize("spec", [SPEC, SPEC.unquantized(), *FOREIGN, ExecutionSpec(activation_scale="tensor")])
@pytest.mark.parametrize("size", [3, 4])
def test_only_a_large_batch_takes_the_sparse_exchange_and_it_changes_no_bit(spec, size, monkeypatch):
    monkeypatch.setattr("nvfp4_plugins.ranks.LARGEST_ALL_REDUCE", 20_000)
    weights, batches = layer_weights(10, 128, 64), [routed(tokens, 128, 10, 4) for tokens in (7, 35)]
    batches[1][1][3, 1] = -1

    def run(ranks, inputs):
        return stored(weights, spec, ranks)(*inputs), ranks._group.sent

    for inputs, sparse in zip(batches, (False, spec.activation_scale != "tensor")):
        outputs, sent = zip(*on_ranks(size, partial(run, inputs=inputs)))
        assert all(sent) if sparse else not any(sent)
        if spec.activation_scale != "tensor":
            assert all(same_bits(got, pack_experts(*weights, spec)(*inputs)) for got in outputs)


@pytest.mark.parametrize("size", [2, 3])
def test_the_exchange_completes_even_if_the_ranks_route_differently(monkeypatch, size):
    """An engine profiles its memory with a large batch, before any weights have arrived."""
    monkeypatch.setattr("nvfp4_plugins.ranks.LARGEST_ALL_REDUCE", 0)
    weights, batches = layer_weights(10, 128, 64), [routed(20, 128, 10, 4) for _ in range(size)]
    first, *others = on_ranks(size, lambda ranks: stored(weights, SPEC, ranks)(*batches[ranks.rank]))
    assert all(same_bits(first, other) for other in others)


def test_more_ranks_than_experts_are_refused():
    with pytest.raises(SettingError, match="4 ranks cannot share 3 experts"):
        on_ranks(4, lambda ranks: stored(layer_weights(3, 32, 32), SPEC, ranks))


def test_ranks_are_accepted_exactly_where_each_head_reads_its_own_kv_head():
    for heads, kv_heads in ((24, 8), (32, 4), (12, 6), (6, 6), (28, 4)):
        config = tiny_config(num_attention_heads=heads, num_key_value_heads=kv_heads)
        for size in range(1, 33):
            own, own_kv = heads // size, max(1, kv_heads // size)
            read = [rank * kv_heads // size + head * own_kv // own for rank in range(size) for head in range(own)]
            if read == [head * kv_heads // heads for head in range(heads)]:
                check_heads(config, size)
            else:
                with pytest.raises(SettingError, match=f"{size} ranks cannot share {heads} attention heads"):
                    check_heads(config, size)
    with pytest.raises(SettingError, match=r"a delta net's 2 key heads: .* one of 1, 2$"):
        check_heads(tiny_config("qwen3_next"), 4)
    config = tiny_config(num_attention_heads=24, num_key_value_heads=8)
    with pytest.raises(SettingError, match="one of 1, 2, 4, 8, 24"):
        on_ranks(3, lambda ranks: StrictModel(config, SPEC, ranks))


def test_a_fault_that_one_rank_sees_stops_all_until_a_whole_update():
    model = convert(tiny_model(device=DEVICE), SPEC)
    good, name = model.state_dict(), "model.layers.0.mlp.experts.down_proj"
    bad = {**good, name: good[name].index_fill(0, torch.tensor([5], device=DEVICE), torch.nan)}

    def update(ranks):
        with DEVICE:
            updates = connect(StrictModel(model.config, SPEC, ranks), ranks, None)
        updates.load(bad.items())
        for _ in range(2):
            with pytest.raises(SyncError, match="down_proj in layer 0 holds a NaN"):
                updates.finish()
            assert updates.unfinished and updates.receiver.problem()
        updates.load(good.items())
        updates.finish()
        return updates.unfinished

    assert on_ranks(2, update) == [False, False]


WIDE = [("qwen3_moe", 8, {**QWEN3_30B_WIDTHS, "num_experts": 16})]
TINY = [("qwen3_moe", 2, {}), ("qwen2_moe", 4, {}), ("mixtral", 4, {}), ("granitemoe", 2, {}), ("olmoe", 4, {})]
TINY += [("glm4_moe", 2, {"num_hidden_layers": 3})]
OTHERS = [("deepseek_v3", 2, {"num_hidden_layers": 3}), ("gpt_oss", 4, {})]
OTHERS += [("glm4_moe_lite", 4, {"num_hidden_layers": 3, "q_lora_rank": None})]
HYBRID = [("qwen3_next", 2, {}), ("qwen3_5_moe", 4, {"linear_num_key_heads": 4, "linear_num_value_heads": 8})]


@pytest.mark.parametrize(("family", "size", "changes"), (WIDE + TINY[-2:] if GPU else TINY) + HYBRID + OTHERS)
def test_the_strict_model(family, size, changes):
    """With more ranks than key heads, biases, a shared expert, a tied head and a norm that spans all heads."""
    model = convert(tiny_model(family, device=DEVICE, vocab_size=336, **changes), SPEC)
    ids, packed = torch.randint(336, (1, 70), device=DEVICE), list(stream(model, max_bytes=5000))

    def logits(ranks):
        with DEVICE:
            shard = StrictModel(model.config, SPEC, ranks)
        receiver = connect(shard, ranks, None).receiver
        receiver.receive(packed)
        receiver.finish()
        assert sum(p.nbytes for p in shard.parameters()) < 0.8 * sum(tensor.nbytes for _, tensor in packed)
        return Paged(shard, ids).whole()

    want = model(ids, use_cache=False).logits
    assert all(same_bits(got, want) for got in on_ranks(size, logits))
