import pytest
import torch
from helpers import same_bits
from tiny import FAMILIES, tiny_model

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.models.layout import expert_modules
from nvfp4_plugins.models.replay import Replay, recorded_routes


def watched(family):
    model = convert(tiny_model(family), ExecutionSpec(alignment="experts"))
    seen = {}
    for index, (_, module) in expert_modules(model).items():
        module.register_forward_pre_hook(lambda _, inputs, index=index: seen.update({index: inputs[1]}))
    return model, Replay(model), seen, torch.randint(331, (2, 9))


@pytest.mark.parametrize("family", FAMILIES)
def test_given_routes_are_taken_and_the_models_own_change_no_bit(family):
    model, replay, seen, ids = watched(family)
    free = model(ids, use_cache=False).logits
    own = torch.stack([seen.get(layer, seen[1]) for layer in range(2)], 1)
    replay.routes = own
    assert same_bits(model(ids, use_cache=False).logits, free)

    replay.routes = (own + 1) % 6
    replay.routes[0] = -1
    assert not same_bits(model(ids, use_cache=False).logits, free)
    for layer, used in seen.items():
        assert torch.equal(used[1:], replay.routes[1:, layer]) and torch.equal(used[0], own[0, layer])


def test_recomputation_replays_too_and_the_router_still_learns():
    model, replay, _, ids = watched("qwen3_moe")
    replay.routes = torch.rand(18, 2, 6).argsort()[..., :2]

    def gradients():
        return torch.autograd.grad(model.train()(ids, labels=ids, use_cache=False).loss, list(model.parameters()))

    kept = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert all(same_bits(a, b) and a.any() for a, b in zip(kept, gradients()))


def test_recorded_routes_bring_their_weights_only_where_the_set_of_experts_differs():
    model, ids, used = convert(tiny_model(), ExecutionSpec(alignment="strict")), torch.randint(331, (1, 9)), {}
    for layer, (_, module) in expert_modules(model).items():
        module.register_forward_hook(lambda _, inputs, output, layer=layer: used.update({layer: inputs[1:]}))
    free = model(ids).logits
    routes = {layer: [(index.flip(1), weights / 2)] for layer, (index, weights) in used.items()}
    with recorded_routes(model, routes):
        assert same_bits(model(ids).logits, free)
        index, weights = routes[0][0]
        index[4] = (index[4] + 1) % 6
        assert not same_bits(model(ids).logits, free)
    assert torch.equal(used[0][0][4], index[4]) and same_bits(used[0][1][4], weights[4])
    assert same_bits(model(ids).logits, free)


def test_routes_that_do_not_fit_are_refused():
    model, replay, _, ids = watched("qwen3_moe")
    replay.routes = torch.zeros(17, 2, 2, dtype=torch.long)
    with pytest.raises(SettingError, match="do not fit the router of layer 0"):
        model(ids)
