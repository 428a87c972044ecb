"""Decodes a quantized checkpoint's tensors to BF16, using the library that defines each format."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import versions
from ..errors import SettingError
from ..ops.experts import is_finite
from .files import Entry
from .published import FP8, INT4, MXFP4, Published

_FLOATS = ("BF16", "F16", "F32")
_PLAIN = (*_FLOATS, "F64", "I64", "BOOL")
"""The dtypes of tensors that are not quantized."""
_MX_BLOCK = 32

Decoded = Iterator[tuple[str, Entry]]


class _Stored:
    """The tensors that no decoder has taken yet."""

    def __init__(self, tensors: dict[str, Entry]) -> None:
        self.left = dict(tensors)

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.left if name.endswith(suffix)]

    def take(self, name: str, dtypes: tuple[str, ...], shape: tuple[int | None, ...] | None = None) -> Entry:
        """Removes and returns a tensor after checking its dtype and shape. None in `shape` matches any size."""
        if (entry := self.left.pop(name, None)) is None:
            raise SettingError(f"the checkpoint lacks {name}: copy it again")
        if entry.dtype not in dtypes:
            raise SettingError(f"{name} is {entry.dtype}, but its quantization_config implies {' or '.join(dtypes)}")
        if shape and (len(shape) != len(entry.shape) or any(a not in (None, b) for a, b in zip(shape, entry.shape))):
            wanted = str(shape).replace("None", "any")
            raise SettingError(f"{name} has shape {entry.shape}, but its quantization_config implies {wanted}")
        return entry


def check_library(form: str) -> None:
    """Raises SettingError if the library that decodes `form` is missing or too old."""
    if form == INT4:
        if importlib.util.find_spec("compressed_tensors") is None:
            raise SettingError(f"reading {INT4} needs compressed-tensors: run `pip install compressed-tensors`")
        versions.COMPRESSED_TENSORS.require()


def decode(published: Published, tensors: dict[str, Entry]) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """Returns the quantized weights, which decode to BF16 when read, and all other tensors as they are stored.

    Raises SettingError if the tensors do not match the checkpoint's `quantization_config`.
    """
    if not all(entry.dtype for entry in tensors.values()):
        raise SettingError(f"a checkpoint in {published.form} must be stored as safetensors")
    stored = _Stored(tensors)
    decoded = dict({FP8: _fp8, MXFP4: _mxfp4, INT4: _int4}[published.form](stored, published.settings))
    for name, entry in stored.left.items():
        if name in decoded:
            raise SettingError(f"the checkpoint holds {name} both quantized and not: copy it again")
        if entry.dtype not in _PLAIN:
            raise SettingError(f"{name} is {entry.dtype}, but lacks its scales or is no part of {published.form}")
    if not decoded:
        raise SettingError(f"no tensor is in {published.form}: remove quantization_config from config.json")
    return decoded, stored.left


def _entry(name: str, shape: tuple[int, ...], decoder: Callable[..., Tensor], *parts: Entry) -> tuple[str, Entry]:
    def read() -> Tensor:
        tensors = [part.read() for part in parts]
        weight = torch.empty(shape, dtype=torch.bfloat16)
        # Decode one expert at a time, because a decoder's temporaries are several times as large as its result.
        for matrix, *inputs in zip(weight, *tensors) if len(shape) == 3 else [(weight, *tensors)]:
            matrix.copy_(decoder(*inputs))
        if weight.numel() and not is_finite(weight):
            raise SettingError(f"{name} decodes to a NaN or an infinity: copy the checkpoint again")
        return weight

    return name, Entry(shape, read, "BF16")


def _fp8(stored: _Stored, settings: dict[str, Any]) -> Decoded:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    height, width = settings["weight_block_size"]
    operation = Fp8Dequantize(SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=(height, width))))

    def decoder(codes: Tensor, scales: Tensor) -> Tensor:
        # Pad to whole blocks: transformers would reject a partial block, or infer another block size.
        rows, columns = codes.shape
        padding = 0, -columns % width, 0, -rows % height
        whole = [torch.nn.functional.pad(codes.view(torch.uint8), padding).view(codes.dtype)]
        inputs = {"weight$": whole, "weight": whole, "weight_scale_inv": [scales.float()]}  # releases differ in the key
        return operation.convert(inputs, full_layer_name="weight")["weight"][:rows, :columns]

    for name in stored.stems("_scale_inv"):
        stacked = name in stored.left and len(stored.left[name].shape) == 3
        codes = stored.take(name, ("F8_E4M3",), (None,) * (2 + stacked))
        *experts, rows, columns = codes.shape
        grid = (*experts, -(-rows // height), -(-columns // width))
        yield _entry(name, codes.shape, decoder, codes, stored.take(f"{name}_scale_inv", _FLOATS, grid))


def _mxfp4(stored: _Stored, settings: dict[str, Any]) -> Decoded:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def decoder(blocks: Tensor, scales: Tensor) -> Tensor:
        return convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.bfloat16)[0]

    for name in stored.stems("_blocks"):
        blocks = stored.take(f"{name}_blocks", ("U8",), (None, None, None, _MX_BLOCK // 2))
        experts, rows, count = grid = blocks.shape[:-1]
        scales = stored.take(f"{name}_scales", ("U8",), grid)
        yield _entry(name, (experts, count * _MX_BLOCK, rows), decoder, blocks, scales)


def _int4(stored: _Stored, settings: dict[str, Any]) -> Decoded:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    try:
        # The groups differ only in which modules they cover, and the tensors' names tell that.
        scheme = QuantizationScheme.model_validate(next(iter(settings["config_groups"].values())))
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise SettingError(f"compressed-tensors cannot read the quantization_config: {cause}") from None

    def decoder(shape: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        state = {"weight_packed": packed, "weight_scale": scales, "weight_shape": shape}
        return compressor.decompress(state, scheme)["weight"]

    for name in stored.stems("_packed"):
        shape = stored.take(f"{name}_shape", ("I32", "I64"), (2,)).read()
        rows, columns = shape.tolist()
        groups, rest = divmod(columns, size := scheme.weights.group_size)
        if rest:
            raise SettingError(f"{name} has {columns} columns, which is no multiple of group_size={size}")
        packed = stored.take(f"{name}_packed", ("I32",), (rows, -(-columns // 8)))
        scales = stored.take(f"{name}_scale", _FLOATS, (rows, groups))
        yield _entry(name, (rows, columns), functools.partial(decoder, shape), packed, scales)
