"""Opens the weight files of a Hugging Face checkpoint without loading their tensors."""

import contextlib
import functools
import json
import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .. import versions
from ..errors import SettingError
from ..models.loading import first_line

_LFS_POINTER = b"version https://git-lfs"
_INDEX = ".index.json"
# In the order in which transformers looks for them.
_NAMES = ("model.safetensors", f"model.safetensors{_INDEX}", "pytorch_model.bin", f"pytorch_model.bin{_INDEX}")


class Entry(NamedTuple):
    """A stored tensor that has not been read yet."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    dtype: str = ""
    """The dtype's name in the safetensors header, such as F8_E4M3. It is empty for tensors from other sources."""


def damaged(path: Path, cause: Exception | str) -> SettingError:
    """The error for a file that cannot be read."""
    if not os.path.exists(path):
        return SettingError(f"{path} is missing: copy the checkpoint again")
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return SettingError(f"{path} is only a Git LFS pointer: run `git lfs pull` in the model's folder")
    return SettingError(f"{path} is truncated or damaged ({first_line(cause)}): copy it again")


def read_json(path: Path, key: str, kind: type) -> Any:
    """Returns one entry of a JSON file. Raises SettingError unless it is a non-empty value of type `kind`."""
    try:
        value = json.loads(path.read_bytes())[key]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path, error) from None
    if not isinstance(value, kind) or not value:
        raise damaged(path, f"its {key} is empty or of the wrong type")
    return value


def read_weights(model: str | Path, config: Any = None) -> dict[str, Entry]:
    """Lists the tensors that transformers would load from a folder or hub name, reading only the files' headers.

    Raises SettingError if a file is missing or damaged.
    """
    names = [own] if (own := getattr(config, "transformers_weights", None)) else _NAMES
    if (first := next(filter(None, (_fetch(model, name) for name in names)), None)) is None:
        raise SettingError(f"{model} has neither {' nor '.join(names)}: save it with save_pretrained")
    files = [first]
    if first.name.endswith(_INDEX):
        shards = sorted(set(map(str, read_json(first, "weight_map", dict).values())))
        files = [_fetch(model, name) or first.parent / name for name in shards]
    tensors: dict[str, Entry] = {}
    for path in files:
        found = _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
        if twice := tensors.keys() & found.keys():
            raise SettingError(f"{min(twice)} is in {path.name} and in another shard: copy the checkpoint again")
        tensors |= found
    return tensors


def _fetch(model: str | Path, name: str) -> Path | None:
    if os.path.isdir(model):
        return Path(model, name) if os.path.lexists(Path(model, name)) else None
    try:
        path = transformers.utils.cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        raise SettingError(f"cannot download {name} of {model}: {first_line(error)}") from None
    return path and Path(path)


def _safetensors(path: Path) -> dict[str, Entry]:
    def read(name: str) -> Tensor:
        try:
            return file.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise damaged(path, error) from None

    versions.SAFETENSORS.require()
    try:
        # Use pread: a mapped file would stay resident as it is read, and could not be larger than memory.
        file = safe_open(path, "pt", backend="pread")
    except (OSError, SafetensorError) as error:
        raise damaged(path, error) from None
    headers = ((name, file.get_slice(name)) for name in file.offset_keys())
    return {name: Entry(tuple(x.get_shape()), functools.partial(read, name), x.get_dtype()) for name, x in headers}


def _pickled(path: Path) -> dict[str, Entry]:
    # Tensors of one file may share their memory, which safetensors refuses to write.
    state = load_state(path, "save it as safetensors")
    return {name: Entry(tuple(tensor.shape), tensor.detach().clone) for name, tensor in state.items()}


def load_state(path: Path, remedy: str) -> dict[str, Tensor]:
    """Loads a state dict that `torch.save` wrote, memory-mapped and without running code from the file.

    Raises SettingError if the file is damaged, or with `remedy` if it holds more than tensors.
    """
    try:
        state = torch.load(os.fspath(path), "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # unpickling stray bytes fails in many ways
        if not (isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path)):
            raise damaged(path, error) from None
        state = None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise SettingError(f"{path} holds more than tensors: {remedy}")
    return state
