"""Tiny random checkpoints, with the tensor names and configs of the quantized releases."""

import json
import re

import torch
import transformers
from exports import change_config, tensors_in
from safetensors.torch import save_file
from tiny import tiny_model

from nvfp4_plugins.cli import main

BLOCK = 16
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
INT4_WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 16, "symmetric": True}
KIMI = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}


def int4(**changes):
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4_WEIGHTS | changes}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
        "kv_cache_scheme": None,
    }


def as_fp8(name, weight, block=BLOCK, scales=torch.float32):
    if not re.search(r"_proj(_with_mqa)?\.weight$", name):
        return None
    grid = [-(-size // block) for size in weight.shape]
    codes = (100 * torch.randn(weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": ((0.5 + torch.rand(grid)) / 1000).to(scales)}


def as_mxfp4(name, weight):
    if not re.search(r"experts\.\w+_proj$", name):
        return None
    grid = len(weight), weight.shape[2], weight.shape[1] // 32
    blocks, scales = torch.randint(256, (*grid, 16)), torch.randint(118, 124, grid)
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}


def as_int4(name, weight):
    if ".experts." not in name:
        return None
    rows, columns = weight.shape
    return {
        f"{name}_packed": torch.randint(-(2**31), 2**31, (rows, columns // 8)).int(),
        f"{name}_scale": ((0.5 + torch.rand(rows, columns // INT4_WEIGHTS["group_size"])) / 50).bfloat16(),
        f"{name}_shape": torch.tensor(weight.shape).int(),
    }


def write_tensors(folder, tensors):
    """In two shards, with every scale in another one than its weight."""
    for path in folder.glob("*.safetensors"):
        path.unlink()
    files = {name: f"part-{int('_scale' in name)}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def publish(folder, settings, encode, family="qwen3_moe", **sizes):
    torch.manual_seed(0)
    tiny_model(family, **sizes).save_pretrained(folder)
    parts = [encode(name, tensor) or {name: tensor.clone()} for name, tensor in tensors_in(folder).items()]
    write_tensors(folder, {name: tensor for part in parts for name, tensor in part.items()})
    change_config(folder, lambda config: config.update(quantization_config=settings))
    return folder


def dequantize(checkpoint, out):
    assert main(["dequantize", str(checkpoint), str(out)]) == 0
    return out


def stock_state(folder, **arguments):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True, **arguments
    )
    assert not loading["missing_keys"] and (arguments or not loading["unexpected_keys"])
    return model.state_dict()


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()


def differing(ours, theirs):
    return [name for name in ours if bits(ours[name]) != bits(theirs[name])]


def compare_with_stock(checkpoint, tmp_path, scales, **arguments):
    """The decoded folder must load as `arguments` make transformers load the quantized one."""
    theirs = stock_state(checkpoint, **arguments)
    ours = stock_state(dequantize(checkpoint, tmp_path / "out"))
    # transformers 5.9 leaves FP8 weights in their scales' FP32.
    theirs = {name: theirs[name].to(tensor.dtype) for name, tensor in ours.items()}
    assert differing(ours, theirs) == []
    # The control: one matrix's scales in another order.
    tensors = {name: tensor.clone() for name, tensor in tensors_in(checkpoint).items()}
    name = next(name for name in tensors if ".experts." in name and name.endswith(scales))
    write_tensors(checkpoint, tensors | {name: tensors[name].roll(1)})
    assert len(differing(stock_state(dequantize(checkpoint, tmp_path / "control")), theirs)) == 1
