"""A checkpoint as trainers save it: a Hugging Face folder, or the shards of verl's FSDP."""

import logging
import os
import shlex
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ..checkpoints.files import Entry, load_state, read_json, read_weights
from ..errors import SettingError
from ..models.loading import first_line, load_config, path_mistake

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.gguf", "*.h5", "*.msgpack", "*.onnx")
"""Files that hold weights or a trainer's state, and are therefore not copied."""
_ABOUT_WEIGHTS = ("*.index.json", "hf_quant_config.json", "nvfp4_export.json")
_TEMPLATES = "additional_chat_templates"


class Source(NamedTuple):
    """A checkpoint's config and its tensors, which have not been read yet."""

    folder: Path
    """The folder that holds the config and the tokenizer."""
    config: Any
    tensors: dict[str, Entry]
    own_names: bool = False
    """Whether the tensors have the names and layout of the model's state dict, rather than `save_pretrained`'s."""


def locate(name: str) -> tuple[Path, str | Path]:
    """Returns the local folder of a checkpoint's small files, and the folder or hub name of its weights."""
    folder = Path(os.path.expanduser(name))
    if not os.path.exists(folder):
        return _from_hub(name), name
    if not folder.is_dir():
        raise SettingError(f"{name} is a file: give the checkpoint's folder")
    return folder, folder


def open_source(name: str) -> Source:
    """Opens a Hugging Face folder, a hub name or a verl checkpoint, without reading any weight.

    Raises SettingError for missing or truncated files, and for checkpoints that must be merged first.
    """
    folder, model = locate(name)
    if model != folder:
        config = _config(folder)
        return Source(folder, config, read_weights(model, config))
    if (folder / "actor").is_dir():
        folder /= "actor"
    if (folder / "../fsdp_config.json").exists() and not any(folder.glob("*.safetensors")):
        folder = folder.resolve().parent  # verl's `huggingface` folder, without weights
    if (folder / "fsdp_config.json").exists() and any(folder.glob("model_world_size_*.pt")):
        return Source(folder / "huggingface", _config(folder / "huggingface"), _fsdp(folder), own_names=True)
    if saved := [*folder.glob("huggingface/*.safetensors"), *folder.glob("model/huggingface/*.safetensors")]:
        folder = saved[0].parent
    elif (folder / "model/dist_ckpt").is_dir():
        raise SettingError(f"{folder} holds Megatron's shards: {_merge_first('megatron', folder)}")
    elif not (folder / "config.json").exists() and (steps := list(folder.glob("global_step_*"))):
        last = max(steps, key=lambda step: (len(step.name), step.name))
        raise SettingError(f"{folder} holds a whole run: give one step, such as {last}")
    config = _config(folder)
    return Source(folder, config, read_weights(folder, config))


def companions(folder: Path, nested: bool = False) -> tuple[list[Path], list[str]]:
    """Returns the files to copy, and the names of the subfolders. With `nested`, their files are included.

    Raises SettingError for a broken link or an unreadable file.
    """
    files, folders = [], []
    inner = [path for path in folder.glob("[!.]*/**/*") if "/." not in str(path.relative_to(folder))] if nested else []
    for path in sorted({*folder.iterdir(), *folder.glob(f"{_TEMPLATES}/*"), *inner}):
        if path == folder / "config.json" or any(map(path.match, (".*", *_WEIGHTS, *_ABOUT_WEIGHTS))):
            continue
        if path.is_file() and os.access(path, os.R_OK):
            files.append(path)
        elif not path.is_dir():
            raise SettingError(f"{path} is a broken link or cannot be read: restore it, or remove it")
        elif path.name != _TEMPLATES:
            folders.append(path.name)
    return files, folders


def _from_hub(name: str) -> Path:
    """Downloads the small files. It skips the model card, so that a cache that transformers filled works offline."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=f"{_TEMPLATES}/*")
        return Path(snapshot_download(name, ignore_patterns=[*_WEIGHTS, ".*", "*/*", "README.md"]))
    except (OSError, ValueError) as error:
        cause = path_mistake(name, error) or f"it is no folder, and the hub does not give it: {first_line(error)}"
        raise SettingError(f"cannot read the model {name}: {cause}") from None


def _config(folder: Path) -> Any:
    if (folder / "adapter_config.json").exists():
        raise SettingError(f"{folder} holds a PEFT adapter: merge it into the model, and export the result")
    if not (folder / "config.json").is_file():
        raise SettingError(f"{folder} has no config.json: give a Hugging Face folder, or verl's global_step_N")
    return load_config(str(folder))


def _merge_first(backend: str, folder: Path) -> str:
    command = f"python -m verl.model_merger merge --backend {backend} --local_dir {shlex.quote(str(folder))}"
    return f"run `{command} --target_dir MERGED`, and export MERGED"


def _fsdp(folder: Path) -> dict[str, Entry]:
    logging.getLogger("torch.distributed.device_mesh").setLevel(logging.ERROR)  # it warns of each mesh
    size, ranks = read_json(folder / "fsdp_config.json", "world_size", int), []
    for rank in range(max(1, size)):
        path = folder / f"model_world_size_{size}_rank_{rank}.pt"
        ranks.append(load_state(path, _merge_first("fsdp", folder)))
        if ranks[-1].keys() != ranks[0].keys():
            raise SettingError(f"{path} holds other tensors than rank 0's file: copy the checkpoint again")
    return {name: _joined(name, [state[name] for state in ranks], folder) for name in ranks[0]}


def _joined(name: str, shards: list[Any], folder: Path) -> Entry:
    first = shards[0]
    if not isinstance(first, DTensor):
        return Entry(tuple(first.shape), lambda: first)
    *replicas, last = first.placements
    dim, parts = getattr(last, "dim", 0), [first._local_tensor]
    # verl's first ranks hold one replica, in order. The pickled mesh would say so only in the torch that wrote it.
    for shard in shards[1:] if last.is_shard() else ():
        if sum(x.shape[dim] for x in parts) >= first.shape[dim]:
            break
        parts.append(shard._local_tensor)
    if not all(place.is_replicate() for place in replicas) or sum(x.shape[dim] for x in parts) != first.shape[dim]:
        raise SettingError(f"{name} is sharded as {first.placements}: {_merge_first('fsdp', folder)}")
    return Entry(tuple(first.shape), lambda: torch.cat(parts, dim))
