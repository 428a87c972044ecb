"""Reads tensors by the names that checkpoints and our exports give them."""

import re

from torch import Tensor

from .. import record
from ..errors import SyncError
from ..models.experts import from_gpt_oss
from ..models.layout import layer_index
from . import wire
from .writer import Writer, check_unquantized

MARK = "nvfp4.export"
"""The name of a tensor that repeats an export's `quantization_config`, as engines read no config on a reload."""
_PART = re.compile(r"nvfp4\.layers\.(\d+)\.(\d+)\.(gate_up_proj|down_proj)\.(codes|block_scales|outer_scale|bf16)")
_MATRICES = ("gate_proj", "up_proj", "down_proj")
# The names that checkpoints give to one expert's matrices, and to the fused matrices of all experts.
_SINGLE = dict(zip(("w1", "w3", "w2", *_MATRICES), _MATRICES * 2))
_FUSED = {
    ".input_linear.weight": "gate_up_proj",
    ".output_linear.weight": "down_proj",
    ".experts.gate_up_proj": "gate_up_proj",
    ".experts.down_proj": "down_proj",
}


def part_name(layer: int, expert: int, projection: str, part: str) -> str:
    """Returns the name under which an export stores one part of an expert's matrix."""
    return f"nvfp4.layers.{layer}.{expert}.{projection}.{part}"


def expert_matrix(name: str) -> tuple[int | None, str] | None:
    """Parses a checkpoint's name into (expert, projection), or returns None if it names no expert matrix.

    The expert is None if the tensor holds all experts.
    """
    single = re.search(r"\.experts\.(\d+)\.(\w+)\.weight$", name)
    if single and single[2] in _SINGLE:
        return int(single[1]), _SINGLE[single[2]]
    return next(((None, projection) for ending, projection in _FUSED.items() if name.endswith(ending)), None)


def is_from_files(name: str) -> bool:
    """Returns whether this name can occur only in a checkpoint or an export, and never in a packed stream."""
    return name == MARK or bool(_PART.fullmatch(name) or expert_matrix(name))


def read_checkpoint(writer: Writer, name: str, tensor: Tensor) -> None:
    """Passes one tensor of an unquantized checkpoint to the writer. Raises `SyncError` if it does not fit."""
    manifest, layer, found = writer.manifest, layer_index(name), expert_matrix(name)
    if layer not in manifest.layers or not found or manifest.unused.is_outside(name):
        writer.write_dense(name, tensor)
        return writer.flush()  # at once, or the GPU would hold a second copy of all dense weights
    expert, projection = found
    if expert is not None:
        return writer.write_matrix(layer, expert, projection, tensor)
    experts, (rows, columns) = manifest.layers[layer].experts, manifest.layers[layer].matrix_shape(projection)
    if manifest.gpt_oss:
        if tensor.shape != (experts, columns, rows):
            raise SyncError(f"{name} is of shape {tuple(tensor.shape)}, not {experts, columns, rows}")
        check_unquantized(name, tensor)
        for expert, matrix in enumerate(tensor.split(1)):
            writer.write_matrix(layer, expert, projection, from_gpt_oss(matrix.to(writer.device), projection)[0])
        return
    if tensor.shape != (experts, rows, columns):
        if not (manifest.may_be_transposed and tensor.shape == (experts, columns, rows)):
            raise SyncError(f"{name} is of shape {tuple(tensor.shape)}, not {experts, rows, columns}")
        tensor = tensor.mT
    for expert, matrix in enumerate(tensor):
        writer.write_matrix(layer, expert, projection, matrix)


class ExportReader:
    """Reads the tensors that only an export has: `MARK` and the experts. The rest are read as a checkpoint's."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._has_parts, self._has_mark = writer, False, False

    def read(self, name: str, tensor: Tensor) -> bool:
        """Reads the tensor if only an export has such a name, and returns whether it did."""
        if name == MARK:
            record.check_quantization(wire.decode(tensor), self._writer.manifest.spec)
            self._has_mark = True
        elif found := _PART.fullmatch(name):
            layer, expert, projection, part = int(found[1]), int(found[2]), found[3], found[4]
            self._has_parts = True
            if part == "bf16":
                self._writer.write_matrix(layer, expert, projection, tensor)
            else:
                self._writer.write_quantized(layer, expert, projection, part, tensor)
        else:
            return False
        return True

    def check(self) -> None:
        """Raises `SyncError` if experts arrived without `MARK`, which alone shows the spec that they were made for."""
        if self._has_parts and not self._has_mark:
            raise SyncError(f"the weights lack {MARK}")
