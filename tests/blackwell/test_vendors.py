"""Transformer Engine's and FlashInfer's compiled kernels, which need a data-center Blackwell GPU."""

import os
from unittest import mock

import pytest
import torch
from helpers import DEVICE, layer_weights, relative_error, routed, same_bits
from vendor_cases import MILES, both_roundings, load_checkpoint, sampler_layer

from nvfp4_plugins import pack_experts
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.reference.experts import route
from nvfp4_plugins.vendors import flashinfer, settings, transformer_engine
from nvfp4_plugins.vendors.patch_points import FLASHINFER, TRANSFORMER_ENGINE

EXPERTS, HIDDEN, INNER, TOP_K = 128, 2048, 768, 8  # Qwen3-30B-A3B's


def needs(library):
    try:
        settings.check_gpu(DEVICE)
        settings.check_release(library)
    except SettingError as error:
        return pytest.mark.skip(reason=str(error).partition(":")[0])
    return pytest.mark.skipif(False, reason="")


@pytest.fixture(autouse=True)
def fresh_worker():
    flashinfer.verify.cache_clear()
    with mock.patch.dict(os.environ):
        yield


def loaded(spec=MILES):
    (method, layer), weights = sampler_layer(EXPERTS, HIDDEN, INNER, spec), layer_weights(EXPERTS, HIDDEN, INNER)
    load_checkpoint(layer, *weights)
    return method, layer, weights


@needs(TRANSFORMER_ENGINE)
@both_roundings
@pytest.mark.parametrize("backward", ["dequantized", "original"])
def test_transformer_engine_passes_its_checks(spec, backward, capsys):
    transformer_engine.start(spec.replace(backward=backward), HIDDEN, INNER, DEVICE)
    assert "passed their checks" in capsys.readouterr().out


@needs(FLASHINFER)
@both_roundings
@pytest.mark.parametrize("tokens", [1, 64, 4096])
def test_flashinfer_has_our_values(spec, tokens):
    (method, layer, weights), inputs = loaded(spec), routed(tokens, HIDDEN, EXPERTS, TOP_K)
    inputs[1][1::7] = -1  # padding
    real, want = inputs[1][:, 0] >= 0, pack_experts(*weights, spec)(*inputs)
    assert relative_error(method.run(layer, *inputs)[real], want[real]) < flashinfer.TOLERANCE


@needs(FLASHINFER)
def test_the_check_stops_flashinfers_fast_math():
    method, layer, _ = loaded()
    del os.environ["FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH"], os.environ["TRTLLM_DISABLE_FP4_QUANT_FAST_MATH"]
    with pytest.raises(SettingError, match="quantizer failed its check"):
        method.run(layer, *routed(8, HIDDEN, EXPERTS, TOP_K))


@needs(FLASHINFER)
def test_a_captured_graph_runs_the_next_weights():
    (method, layer, _), inputs = loaded(), routed(32, HIDDEN, EXPERTS, TOP_K)
    before = method.run(layer, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = method.run(layer, *inputs)
    load_checkpoint(layer, *layer_weights(EXPERTS, HIDDEN, INNER))
    graph.replay()
    assert same_bits(out, method.run(layer, *inputs)) and not same_bits(out, before)


@needs(TRANSFORMER_ENGINE)
@needs(FLASHINFER)
def test_learner_and_sampler_agree():
    (method, layer, weights), (hidden, index, p) = loaded(), routed(512, HIDDEN, EXPERTS, TOP_K)
    tokens, slots = (torch.cat(part) for part in zip(*(expert[2:] for expert in route(index, EXPERTS))))
    counts = index.flatten().bincount(minlength=EXPERTS).tolist()
    y = transformer_engine.expert_rows(*map(transformer_engine.grouped_linear, weights), hidden[tokens], counts, MILES)
    learner = torch.zeros_like(hidden, dtype=torch.float32).index_add(0, tokens, y.float() * p[tokens, slots, None])
    assert relative_error(method.run(layer, hidden, index, p), learner) < flashinfer.TOLERANCE
