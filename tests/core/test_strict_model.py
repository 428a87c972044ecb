import copy

import pytest
import torch
from helpers import relative_error, same_bits
from tiny import DESCRIBED, HYBRID_FAMILIES, tiny_model

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.models import recompute, strict
from nvfp4_plugins.reference import experts as reference_experts
from nvfp4_plugins.reference import strict as reference

STRICT = ExecutionSpec(alignment="strict", bf16_last_layers=0.5)
each_family = pytest.mark.parametrize("family", DESCRIBED)


@each_family
@torch.no_grad()
def test_alone_packed_padded_and_cached_give_the_same_bits(family):
    model = convert(tiny_model(family, num_hidden_layers=2 if family in HYBRID_FAMILIES else 3), STRICT)
    a, b = torch.randint(331, (1, 19)), torch.randint(331, (1, 7))
    want = model(b).logits[0]
    positions = torch.cat([torch.arange(19), torch.arange(7)])[None]
    assert same_bits(model(torch.cat([a, b], 1), position_ids=positions).logits[0, 19:], want)
    assert not same_bits(model(torch.cat([a, b], 1)).logits[0, 19:], want)

    for left in (0, 5, 12):
        ids = torch.cat([a, torch.nn.functional.pad(b, (left, 12 - left))])
        mask = torch.ones_like(ids)
        mask[1, :left] = mask[1, left + 7 :] = 0
        positions = (mask.cumsum(1) - 1) * mask
        assert same_bits(model(ids, mask, positions).logits[1, left : left + 7], want)
    cache = model(ids[:, :15], mask[:, :15], positions[:, :15]).past_key_values
    for start, end in ((15, 18), (18, 19)):
        step = model(ids[:, start:end], mask[:, :end], positions[:, start:end], cache).logits[1]
        assert same_bits(step, want[start - 12 : end - 12])


def test_yarn_survives_a_cast_and_fp32_masters_change_nothing():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
    model, ids = (
        tiny_model(dtype=torch.float32, rope_parameters=yarn, num_experts_per_tok=6),
        torch.randint(331, (1, 300)),
    )
    stock = model(ids).logits
    got = convert(model, STRICT.unquantized())(ids).logits
    assert relative_error(got, stock) < 0.03
    assert same_bits(model.bfloat16()(ids).logits, got)


def test_score_with_and_without_recompute():
    model, ids = convert(tiny_model("granitemoe"), STRICT), torch.randint(300, (2, 9))
    want = (model(ids).logits[..., :300].double() / 0.7).log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    results = [strict.score(model, ids, 0.7, 300, recompute=recompute, input_ids=ids)[0] for recompute in (False, True)]
    assert same_bits(*results) and (results[0] - want).abs().max() < 2e-6
    grads = [torch.autograd.grad(result.sum(), model.lm_head.weight)[0] for result in (*results, want)]
    assert same_bits(*grads[:2]) and relative_error(grads[0], grads[2]) < 0.01


def test_banned_ids_have_no_share_in_the_score():
    model, ids = convert(tiny_model(), STRICT), torch.randint(300, (2, 9))
    logits = model(ids).logits.flatten(0, 1).float().index_fill(1, torch.tensor([305, 310]), -torch.inf)
    want = reference.log_softmax(logits / 0.7).gather(1, ids.view(-1, 1)).view(2, 9)
    got, entropy = strict.score(model, ids, 0.7, banned=[305, 310], input_ids=ids)
    assert same_bits(got, want) and not same_bits(strict.score(model, ids, 0.7, input_ids=ids)[0], want)
    (grad,) = torch.autograd.grad((got + entropy).sum(), model.lm_head.weight)
    assert grad.isfinite().all() and grad[304].any() and not grad[305].any()


@pytest.mark.parametrize("activation", [torch.sigmoid, torch.nn.functional.silu])
def test_torchs_activations_do_not_depend_on_the_position(activation):
    """Shared experts keep them. torch has a vector loop and a scalar one for the remainder."""
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16)
    values = values[values.isfinite()]
    assert same_bits(activation(values), torch.cat([activation(few) for few in values.split(3)]))


def test_router_logits_are_still_recorded_and_holes_are_refused():
    model, ids = convert(tiny_model(), STRICT), torch.randint(331, (1, 4))
    assert model(ids, output_router_logits=True).aux_loss > 0
    with pytest.raises(SettingError, match="without holes"):
        model(ids, torch.tensor([[1, 0, 1, 1]]))


def test_converting_again_undoes_strict():
    model, ids, spec = tiny_model(), torch.randint(331, (1, 9)), ExecutionSpec(alignment="experts")
    want = convert(copy.deepcopy(model), spec)(ids).logits
    assert not same_bits(convert(model, STRICT)(ids).logits, want)
    assert same_bits(convert(model, spec)(ids).logits, want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_runs_attention_once_where_there_is_room(monkeypatch, reentrant):
    model, ids, runs = convert(tiny_model(num_hidden_layers=3), STRICT).train(), torch.randint(331, (2, 9)), []
    monkeypatch.setattr(reference, "attention", lambda *a, run=reference.attention: runs.append(run(*a)))

    def gradients():
        model.zero_grad()
        runs.clear()
        # Two passes before one backward pass: each must find its own outputs.
        sum(model(rows, use_cache=False).logits.float().square().sum() for rows in (ids, ids.flip(1))).backward()
        return [parameter.grad for parameter in model.parameters()], len(runs)

    want, _ = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    layer = ids.numel() * model.config.num_attention_heads * (2 * model.config.head_dim + 4)
    counts = []
    for room in (3 * layer, 2 * layer - 1, 0):
        monkeypatch.setattr(recompute, "_room", lambda device, room=room: room)
        got, count = gradients()
        counts.append(count)
        assert all(map(same_bits, got, want))
    assert counts == [6, 10, 12]


@each_family
def test_recomputation_stops_before_the_experts_second_linear(monkeypatch, family):
    model = convert(tiny_model(family), ExecutionSpec(alignment="strict")).train()
    runs, second = [], reference_experts.second_linear
    monkeypatch.setattr(reference_experts, "second_linear", lambda *a: runs.append(1) or second(*a))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = model(torch.randint(331, (2, 9)), use_cache=False).logits.float().square().sum()
    forward = len(runs)
    loss.backward()
    assert len(runs) == forward > 0
