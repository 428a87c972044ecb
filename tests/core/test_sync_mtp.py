"""The layer for multi-token prediction in weight updates, without an engine."""

import pytest
import torch
from helpers import DEVICE, same_bits
from mtp_layers import StockMtp
from samplers import Holder
from tiny import tiny_model

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.errors import SyncError
from nvfp4_plugins.ranks import ALONE
from nvfp4_plugins.samplers.mtp import MtpModel
from nvfp4_plugins.samplers.strict import StrictModel
from nvfp4_plugins.samplers.weights import connect
from nvfp4_plugins.sync.sender import Sender

SPEC = ExecutionSpec(alignment="strict")


@pytest.fixture
def model():
    return convert(tiny_model("glm4_moe", device=DEVICE, num_nextn_predict_layers=1), SPEC)


def stream(model, layer=None):
    return list(Sender(model, SPEC)(model.state_dict() | (layer.state(2) if layer else {}), DEVICE, 5000, 1))


def sampler(model, layer):
    with DEVICE:
        drafter = MtpModel(policy := StrictModel(model.config, SPEC, ALONE), ALONE)
    for tensor in layer.tensors(2).items():
        drafter.writer.read(*tensor)
    drafter.writer.check()
    (updates := connect(policy, ALONE, None)).receiver.attach_mtp(drafter.writer)
    return drafter, updates


def same(*drafters):
    return all(map(same_bits, *(drafter.parameters() for drafter in drafters)))


def test_a_stream_replaces_the_layer_only_if_it_has_one(model):
    first, second = StockMtp("glm4_moe"), StockMtp("glm4_moe")
    drafter, updates = sampler(model, first)
    updates.load(stream(model))
    assert same(drafter, sampler(model, first)[0])
    updates.load(stream(model, second))
    assert same(drafter, sampler(model, second)[0]) and not same(drafter, sampler(model, first)[0])


def test_only_a_whole_layer_mends_an_interrupted_one(model):
    _, updates = sampler(model, layer := StockMtp("glm4_moe"))
    updates.load(stream(model, layer)[:-2])
    with pytest.raises(SyncError, match="in the MTP layer, the weights lack"):
        updates.load(stream(model))
    updates.load(stream(model, layer))
    assert updates.receiver.problem() is None


def test_a_layer_with_a_nan_is_refused_at_the_first_load(model):
    (layer := StockMtp("glm4_moe")).projection[0, 0] = torch.nan
    with pytest.raises(SyncError, match=r"model\.layers\.2\.eh_proj\.weight holds a NaN"):
        sampler(model, layer)


def test_a_sampler_that_does_not_draft_leaves_the_layer_out(model):
    (holder := Holder(model, SPEC)).take(stream(model, StockMtp("glm4_moe")))
    assert holder.holds(model)
