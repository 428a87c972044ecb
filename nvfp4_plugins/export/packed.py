"""The plugin's own format, which `docs/export.md` describes and `sync/checkpoint.py` reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import record
from ..models.alignment import resolve_alignment
from ..spec import ExecutionSpec
from ..sync import wire
from ..sync.checkpoint import MARK, part_name
from .destination import write_companions, write_shards
from .weights import Weights


def _tensors(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    yield MARK, wire.encode(record.export_quantization(weights.spec), torch.device("cpu"))
    yield from weights.dense_tensors()
    for layer in weights.each_layer("writing"):
        for expert, projection, matrix in weights.matrices(layer):
            parts = {"bf16": matrix} if isinstance(matrix, Tensor) else matrix._asdict()
            yield from ((part_name(layer, expert, projection, part), tensor) for part, tensor in parts.items())


def write(weights: Weights, folder: Path) -> list[str]:
    """Writes the packed checkpoint into `folder`, and returns notes for the user."""
    # Use file names that transformers does not load: it would ignore our quant_method and leave the experts random.
    write_shards(folder, "nvfp4", _tensors(weights))
    entries = {
        record.KEY: record.make_record(weights.spec),
        "quantization_config": record.export_quantization(weights.spec),
    }
    write_companions(folder, weights, **entries)
    return _promises(weights.spec, weights.source.config)


def _promises(spec: ExecutionSpec, config: Any) -> list[str]:
    """Tells the user how closely engines with default settings will reproduce the learner from this export."""
    if spec.alignment == "quantizer":
        return [
            "It holds the trained weights. Under alignment=quantizer, engines need nvfp4-plugins, FlashInfer and a "
            "Blackwell GPU. For other GPUs, export with --nvfp4 alignment=auto."
        ]
    if resolve_alignment(spec, config)[0].alignment == "strict":
        lines = ["With nvfp4-plugins, vLLM and SGLang give the log-probabilities of this spec's learner bit for bit."]
    else:
        lines = [
            "With nvfp4-plugins, vLLM runs the expert layers of this spec's learner exactly. Its other layers are "
            "its own, so log-probabilities differ. SGLang does the same, but refuses some families (docs/sglang.md)."
        ]
    if spec.reference_only:
        lines.append(f"{', '.join(spec.reference_only)} has no kernels: switch the engine's CUDA graphs off.")
    return lines
