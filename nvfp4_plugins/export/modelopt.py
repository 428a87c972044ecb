"""NVIDIA ModelOpt's NVFP4 checkpoints, which stock engines load: one outer scale per matrix, and static activations."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import __version__
from ..checkpoints.files import Entry, read_weights
from ..errors import SettingError
from ..format import BLOCK, QuantizedTensor
from ..models.experts import is_gpt_oss
from ..models.layout import PROJECTIONS
from ..spec import ExecutionSpec
from ..sync.checkpoint import expert_matrix
from .destination import write_companions, write_json, write_shards
from .measure import Measurement, Ranges, input_scale
from .weights import Weights

REPORT, REPORT_VERSION = "nvfp4_export.json", 1


def one_outer_scale(matrix: QuantizedTensor) -> QuantizedTensor:
    """Gives a matrix a single outer scale, by keeping the codes and folding each row's scale into its block scales.

    That rounds each block scale once more, by at most 1/16. Requantizing the master weights would change the codes.
    """
    largest = matrix.outer_scale.max().expand_as(matrix.outer_scale)
    scales = matrix.block_scales.float() * (matrix.outer_scale / largest)[:, None]
    return QuantizedTensor(matrix.codes, scales.to(torch.float8_e4m3fn), largest)


def losses(spec: ExecutionSpec) -> list[str]:
    """Lists, as sentences for the user, the parts of a spec that ModelOpt's format cannot express."""
    found = {
        "Requantized: each row's outer scale is folded into its block scales.": spec.weight_scale == "row",
        "Activations get static scales, calibrated on the prompts.": spec.activation_scale != "none",
        "Activations lose 4over6.": spec.activation_scale != "none" and spec.four_over_six,
        "Engines apply the router weight after FC2.": spec.router_weight != "after_fc2",
        "Each engine's kernel chooses where SwiGLU rounds.": spec.swiglu_cast != "before",
        "The 8-bit KV cache is lost: engines use their own, and the change below omits that.": spec.kv_cache == "int8",
    }
    return [text for text, holds in found.items() if holds]


def _modules(weights: Weights, layer: int) -> tuple[str, dict[str, list[str]]]:
    """Returns the name under which engines load a layer's experts, and the linears that make up each projection."""
    from transformers.core_model_loading import revert_weight_conversion

    module, experts = weights.layers[layer]
    saved = next(iter(revert_weight_conversion(weights.model, {f"{module}.down_proj": experts.down_proj.detach()})))
    if expert_matrix(saved) is None:
        raise SettingError(f"transformers saves the experts as {saved}, which has no known ModelOpt form")
    granite = saved.endswith(".output_linear.weight")
    linears = ["w1", "w3", "w2"] if granite or saved.endswith(".w2.weight") else ["gate_proj", "up_proj", "down_proj"]
    stem = saved.partition(".output_linear." if granite else ".experts.")[0]
    return f"{stem}.experts", dict(zip(PROJECTIONS, (linears[:2], linears[2:])))


def _tensors(weights: Weights, ranges: Ranges) -> Iterator[tuple[str, Tensor]]:
    yield from weights.dense_tensors()
    for layer in weights.each_layer("writing"):
        experts, linears = _modules(weights, layer)
        for expert, projection, matrix in weights.matrices(layer):
            if isinstance(matrix, Tensor):
                rows, scalars = {"weight": matrix}, {}
            else:
                codes, block_scales, outer_scale = one_outer_scale(matrix)
                rows, scalars = {"weight": codes, "weight_scale": block_scales}, {"weight_scale_2": outer_scale[0]}
                scalars |= {"input_scale": input_scale(ranges[layer, projection])} if ranges else {}
            for index, linear in enumerate(linears[projection]):
                halves = {part: tensor.chunk(len(linears[projection]))[index] for part, tensor in rows.items()}
                for part, tensor in (halves | scalars).items():
                    yield f"{experts}.{expert}.{linear}.{part}", tensor.clone()


def _read_back(weights: Weights, written: dict[str, Entry], layer: int) -> dict[str, list[QuantizedTensor]]:
    """A quantized layer's matrices by projection and expert, from the files."""
    experts, linears = _modules(weights, layer)

    def read(expert: int, projection: str) -> QuantizedTensor:
        codes, scales, outer = (
            [written[f"{experts}.{expert}.{linear}.{part}"].read() for linear in linears[projection]]
            for part in ("weight", "weight_scale", "weight_scale_2")
        )
        return QuantizedTensor(torch.cat(codes), torch.cat(scales), outer[0].expand(sum(map(len, codes))))

    count = len(weights.layers[layer][1].down_proj)
    return {projection: [read(expert, projection) for expert in range(count)] for projection in PROJECTIONS}


def _excluded(weights: Weights) -> list[str]:
    """Returns wildcards for all modules without quantized experts, since engines treat every other linear as NVFP4."""
    quantized = [_modules(weights, layer)[0] + "." for layer in weights.layers if weights.spec_of(layer).quantized]
    patterns = {"lm_head*"}
    for name in weights.names.values():
        paths = itertools.accumulate(f"{step}." for step in name.split("."))
        path = next(path for path in paths if not any(experts.startswith(path) for experts in quantized))
        # `layers.1*` would match layer 10.
        patterns.add(f"{path}*" if path[-2].isdigit() else f"{path[:-1]}*")
    return sorted(patterns)


def _configs(weights: Weights) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns `hf_quant_config.json` and the equivalent `quantization_config`. Engines differ in which they read."""
    producer, excluded = {"name": "nvfp4-plugins", "version": __version__}, _excluded(weights)
    w4a4 = weights.spec.activation_scale != "none"
    common = {"quant_algo": "NVFP4" if w4a4 else "W4A16_NVFP4", "group_size": BLOCK}
    scheme = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK}
    group = {**({"input_activations": scheme} if w4a4 else {}), "weights": scheme, "targets": ["Linear"]}
    own = {"producer": producer, "quantization": {**common, "kv_cache_quant_algo": None, "exclude_modules": excluded}}
    inline = {"quant_method": "modelopt", **common, "config_groups": {"group_0": group}, "ignore": excluded}
    return own, {**inline, "producer": producer}


def write(weights: Weights, folder: Path, prompts: Path | None, sequences: int, tokens: int) -> list[str]:
    """Writes a ModelOpt checkpoint and its report into `folder`, and returns notes for the user.

    If the format cannot express the spec, the change is measured on the prompts. Raises SettingError for gpt-oss.
    """
    if any(is_gpt_oss(module) for _, module in weights.layers.values()):
        raise SettingError("--format modelopt does not cover gpt-oss's experts: use --format plugin")
    own, inline = _configs(weights)
    lost = losses(weights.spec)
    measurement = Measurement(weights, prompts, sequences, tokens) if lost else None
    ranges = measurement.run_trained() if measurement else {}
    write_json(folder / "model.safetensors.index.json", write_shards(folder, "model", _tensors(weights, ranges)))
    written = read_weights(folder)
    change = measurement and measurement.run_stock(lambda layer: _read_back(weights, written, layer))
    report = {"version": REPORT_VERSION, "spec": weights.spec.to_dict(), "losses": lost, "logprob_change": change}
    write_json(folder / REPORT, report)
    write_json(folder / "hf_quant_config.json", own)
    write_companions(folder, weights, quantization_config=inline)

    kept = ["The weights' bytes carry over unchanged."] if weights.spec.weight_scale == "expert" else []
    return [*kept, *lost, *(_describe(change) if change else [])]


def _describe(change: dict[str, Any]) -> list[str]:
    lines = [
        f"Change in log-probabilities on {change['tokens']:,} tokens of {change['prompts']} prompts: "
        f"mean {change['mean']:.3g}, p99 {change['p99']:.3g}, max {change['max']:.3g}; KL {change['kl']:.3g} nats."
    ]
    if change["calibration_tokens"]:
        lines.append(
            f"Calibrated on {change['calibration_tokens']:,} other tokens. "
            f"{change['clipped_fraction']:.2%} of the measured expert inputs exceed their scale and are clipped."
        )
        if change["source"] != "file":
            lines.append(f"The prompts were {change['source']}. To deploy, pass --prompts with text of your task.")
    return [*lines, "This is not the trained policy bit for bit. The plugin's format keeps its experts exactly."]
