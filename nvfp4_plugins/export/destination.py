"""Writes an output folder atomically: it is built under a temporary name, shard by shard, and then renamed."""

import contextlib
import fcntl
import glob
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .. import record
from ..errors import SettingError
from .weights import Weights

SHARD_BYTES = 1 << 29
_UNFINISHED = ".nvfp4-unfinished-"


def check_destination(out: Path, checkpoint: str | Path) -> Path:
    """Returns `out` with links resolved. Raises SettingError unless it is a new or empty folder outside
    `checkpoint`.
    """
    out, checkpoint = (Path(os.path.realpath(os.path.expanduser(path))) for path in (out, checkpoint))
    if out.is_relative_to(checkpoint):
        raise SettingError(f"{out} is the checkpoint or lies inside it: name a folder outside")
    with _writing(out):
        if out.exists() and not (out.is_dir() and not any(out.iterdir())):
            raise SettingError(f"{out} exists and is not an empty folder: name a new one")
    if out.is_mount() or out == Path.cwd():
        raise SettingError(f"{out} is a mount point or the current folder, and cannot be replaced: name one inside it")
    return out


@contextlib.contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise SettingError(f"cannot write {out}: {error}. Nothing was kept") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> bool:
    """Tries to lock a folder. Returns False if a running export holds the lock, or the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove_remains(out: Path) -> None:
    """Deletes the temporary folders of killed exports to `out`. A running export's is locked, and stays."""
    for folder in out.parent.glob(glob.escape(out.name + _UNFINISHED) + "[0-9a-f]" * 8):
        with contextlib.suppress(OSError), _opened(folder) as descriptor:
            if _lock(descriptor):
                shutil.rmtree(folder)


def _flush(*paths: Path) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Context manager: yields a temporary folder that becomes `out` if the block succeeds, and is removed otherwise."""
    folder = out.parent / f"{out.name}{_UNFINISHED}{secrets.token_hex(4)}"
    try:
        with _writing(out):
            _remove_remains(out)
            folder.mkdir(parents=True)
            with _opened(folder) as descriptor:
                _lock(descriptor)
                yield folder
                _flush(*folder.rglob("*"), folder)
                folder.rename(out)  # fails if something has filled `out` in the meantime
        with contextlib.suppress(OSError):  # the export is complete, even if its parent cannot be read
            _flush(out.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_shards(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Any]:
    """Writes safetensors shards, holding one at a time in memory. Returns their index in transformers' format."""
    shard: dict[str, Tensor] = {}
    files: dict[str, str] = {}
    sizes = [0]

    def close() -> None:
        path = folder / f"{stem}-{len(sizes):05}.safetensors"
        save_file(shard, path, {"format": "pt"})
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        files.update(dict.fromkeys(shard, path.name))
        shard.clear()

    for name, tensor in tensors:
        if shard and sizes[-1] + tensor.nbytes > SHARD_BYTES:
            close()
            sizes.append(0)
        shard[name] = tensor
        sizes[-1] += tensor.nbytes
    close()
    return {"metadata": {"total_size": sum(sizes)}, "weight_map": files}


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes indented JSON in UTF-8, as transformers does."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def copy_companions(folder: Path, source: Path, files: Iterable[Path]) -> dict[str, Any]:
    """Copies the tokenizer and other small files, and returns the entries of `config.json` with a BF16 dtype.

    The caller should write `config.json` last, so that the files of a killed run do not look like a model.
    """
    for path in files:
        target = folder / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    # Start from the checkpoint's own JSON: our transformers might write keys that the engine's does not know.
    config = json.loads((source / "config.json").read_bytes())
    for part in (config, config.get("text_config") or {}):
        part.update({key: "bfloat16" for key in ("dtype", "torch_dtype") if key in part})
    config.pop("transformers_weights", None)
    return {**config, "dtype": "bfloat16"}


def write_companions(folder: Path, weights: Weights, **entries: Any) -> None:
    """Copies the small files, and writes `config.json` with `entries` added. Call it after writing everything else."""
    config = copy_companions(folder, weights.source.folder, weights.files)
    for part in (config, config.get("text_config") or {}):
        part.update({key: value for key, value in weights.config_changes.items() if key in part})
    if not weights.config_changes.get("tie_word_embeddings", True):  # the config may have left it to a default
        config["tie_word_embeddings"] = False
    config.pop(record.KEY, None)
    write_json(folder / "config.json", config | entries)
