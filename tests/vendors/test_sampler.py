"""The engines' shared method on FlashInfer's real Python, down to the calls of its compiled kernels."""

import os
import re
from importlib.metadata import files
from types import SimpleNamespace

import pytest
import torch
from helpers import DEVICE, layer_weights, relative_error, routed, same_bits
from tiny import tiny_model
from vendor_cases import MILES, both_roundings, load_checkpoint, sampler_layer

from nvfp4_plugins import pack_experts, quantize
from nvfp4_plugins.errors import SettingError, SyncError
from nvfp4_plugins.ranks import Ranks
from nvfp4_plugins.sync.manifest import Manifest
from nvfp4_plugins.sync.receiver import Receiver
from nvfp4_plugins.sync.sender import Sender
from nvfp4_plugins.sync.writer import Writer
from nvfp4_plugins.vendors import flashinfer, settings

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.filterwarnings("ignore:The FLASHINFER_NVFP4_4OVER6", "ignore:.*hidden_states_scale_layout"),
]


def expected(gate_up, down, inputs, spec=MILES):
    return pack_experts(gate_up, down, spec.replace(swiglu_cast="after"))(*inputs)


@pytest.mark.parametrize(("hidden", "inner"), [(256, 64), (256, 128), (512, 192)])
def test_the_store_holds_what_flashinfers_helpers_make(hidden, inner):
    from flashinfer.batch_invariant.quantization.nvfp4_reference import swizzle_sf_128x4
    from flashinfer_on_cpu import row_order

    (_, layer), (gate_up, down) = sampler_layer(3, hidden, inner), layer_weights(3, hidden, inner)
    load_checkpoint(layer, gate_up, down)
    parts = layer.nvfp4_store.parts()
    for projection, weight in (("gate_up_proj", gate_up.roll(inner, 1)), ("down_proj", down)):
        codes, scales, outer = quantize(weight, "expert", True)
        order = row_order(codes[0], projection == "gate_up_proj")
        assert same_bits(parts[projection, "codes"].view_as(codes), codes[:, order])
        for held, matrix in zip(parts[projection, "block_scales"], scales.view(torch.uint8)):
            assert same_bits(held.flatten(), swizzle_sf_128x4(matrix[order], *weight.shape[1:]).flatten())
        assert same_bits(parts[projection, "outer_scale"].flatten()[:3], outer[:, 0])


@both_roundings
@pytest.mark.parametrize("size", [1, 4])
def test_the_ranks_shares_add_up_to_the_layer(spec, size):
    weights, inputs, total = layer_weights(6, 256, 64), routed(40, 256, 6, 2), 0
    for rank in range(size):
        method, layer = sampler_layer(6, 256, 64, spec, Ranks(SimpleNamespace(rank_in_group=rank, world_size=size)))
        load_checkpoint(layer, *weights)
        total += method.run(layer, *inputs).float()
        assert method.run(layer, *(tensor[:0] for tensor in inputs)).shape == (0, 256)
    assert relative_error(total, expected(*weights, inputs, spec)) < 0.005


def synced_sampler(spec):
    layers = [sampler_layer(6, 256, 64, spec.for_layer(index, 2), index=index) for index in range(2)]
    stores = [layer.nvfp4_store for _, layer in layers]
    manifest = Manifest(tiny_model(hidden_size=256, moe_intermediate_size=64), spec)
    receiver = Receiver(Writer(manifest, stores, lambda tensors: {"dense"}, {"dense"}, DEVICE))

    def sync(model, change=lambda name, tensor: tensor):
        for name, tensor in Sender(model, spec)(model.state_dict(), DEVICE, 40_000, 1):
            receiver.receive([(name, change(name, tensor))])
        receiver.finish()

    return layers, sync


def test_syncs_in_pieces_rewrite_every_byte_in_place_and_the_last_layer_stays_bf16():
    spec, inputs = MILES.replace(bf16_last_layers=0.5), routed(40, 256, 6, 2)
    models = [tiny_model(hidden_size=256, moe_intermediate_size=64) for _ in range(2)]
    layers, sync = synced_sampler(spec)
    (method, layer), (last_method, last) = layers
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    for model in (*models, models[0]):
        for parameter in layer.parameters():  # what sleep leaves
            parameter.data.view(torch.uint8).fill_(0x7F)
        sync(model)
        first, second = ((block.mlp.experts.gate_up_proj, block.mlp.experts.down_proj) for block in model.model.layers)
        assert relative_error(method.run(layer, *inputs), expected(*first, inputs)) < 0.001
        assert same_bits(last_method.run(last, *inputs), pack_experts(*second, spec.unquantized())(*inputs))
        fresh = sampler_layer(6, 256, 64)[1]
        load_checkpoint(fresh, *first)
        assert all(map(same_bits, layer.parameters(), fresh.parameters()))
    assert addresses == [parameter.data_ptr() for parameter in layer.parameters()]
    assert sum(parameter.nbytes for parameter in layer.parameters()) == pack_experts(*first, spec).nbytes

    with pytest.raises(SyncError, match="wrong checksum"):
        sync(models[0], lambda name, tensor: tensor ^ 1 if ".codes." in name else tensor)


def first_use():
    method, layer = sampler_layer(6, 256, 64)
    return lambda: method.run(layer, *routed(4, 256, 6, 2))


def test_the_check_stops_a_quantizer_that_ignores_a_variable():
    run = first_use()
    del os.environ["FLASHINFER_NVFP4_4OVER6_ERR_MODE"]
    for _ in range(2):
        with pytest.raises(SettingError, match=r"FlashInfer's quantizer failed its check.*alignment=experts"):
            run()


def test_the_check_stops_a_kernel_that_quantizes_fc2s_input_another_way(kernels):
    moe = kernels.trtllm_fp4_block_scale_moe
    kernels.trtllm_fp4_block_scale_moe = lambda *a, **k: moe(*a, **k | {"nvfp4_4over6_code": 0})
    with pytest.raises(SettingError, match="FlashInfer's MoE failed its check"):
        first_use()()


@pytest.mark.parametrize("part", ["codes", "block_scales"])
def test_the_check_stops_a_kernel_that_wants_another_layout(monkeypatch, part):
    order = flashinfer._order
    monkeypatch.setattr(flashinfer, "_order", lambda *a: order(*a).sort().values if a[1] == part else order(*a))
    with pytest.raises(SettingError, match="FlashInfer's MoE failed its check"):
        first_use()()


def test_the_tolerance_allows_either_place_of_the_cast():
    weights, inputs = layer_weights(6, 256, 64), routed(200, 256, 6, 2)
    assert 0 < relative_error(pack_experts(*weights, MILES)(*inputs), expected(*weights, inputs)) < flashinfer.TOLERANCE


def test_the_variables_are_those_that_the_compiled_kernels_read():
    (source,) = (file for file in files("flashinfer-python") if file.match("common/envUtils.cpp"))
    assert set(re.findall(r'Env\("(\w*FP4\w*)"\)', source.read_text())) == settings.sampler_variables(MILES).keys()
