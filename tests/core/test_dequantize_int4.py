"""`nvfp4 dequantize` on Kimi-K2-Thinking's form, where compressed-tensors is installed."""

import pytest
import transformers
from exports import change_config, tensors_in
from published import KIMI, as_int4, compare_with_stock, dequantize, differing, int4, publish, write_tensors

from nvfp4_plugins.cli import main

pytest.importorskip("compressed_tensors")


@pytest.fixture
def checkpoint(tmp_path):
    return publish(tmp_path / "in", int4(), as_int4, "deepseek_v3", q_lora_rank=32, v_head_dim=16)


def test_the_weights_are_those_of_the_libraries_own_loading(checkpoint, tmp_path):
    pytest.importorskip("transformers.integrations.compressed_tensors", reason="it cannot load packed experts")
    config = transformers.CompressedTensorsConfig(run_compressed=False)
    compare_with_stock(checkpoint, tmp_path, "_scale", quantization_config=config)


def test_the_weights_are_those_of_compressed_tensors_converter(checkpoint, tmp_path):
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer

    change_config(checkpoint, lambda config: config.update(KIMI))
    theirs = CompressedTensorsDequantizer(checkpoint).process(tensors_in(checkpoint))
    ours = tensors_in(dequantize(checkpoint, tmp_path / "out"))
    assert ours.keys() == theirs.keys() and differing(ours, theirs) == []


@pytest.mark.parametrize("part", ["packed", "scale", "shape"])
def test_a_missing_part_is_named(checkpoint, tmp_path, capsys, part):
    tensors = {name: tensor.clone() for name, tensor in tensors_in(checkpoint).items()}
    del tensors[f"model.layers.1.mlp.experts.2.up_proj.weight_{part}"]
    write_tensors(checkpoint, tensors)
    assert main(["dequantize", str(checkpoint), str(tmp_path / "out")]) == 2
    assert "experts.2.up_proj.weight_" in capsys.readouterr().err
