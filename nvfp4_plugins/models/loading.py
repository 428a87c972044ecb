"""Loads a checkpoint's parts with transformers, for the commands."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import HFValidationError

from .. import log
from ..errors import SettingError
from ..ops.experts import is_finite
from .layout import auto_class, check_unquantized, skeleton
from .remote_code import tokenizer_needs_remote_code

# What transformers reads of a checkpoint's folder.
_MODEL_FILES = (
    *("*config.json", "*.index.json", "*.safetensors", "*.bin", "*.py", "*.jinja", "*/*.jinja", "chat_template.json"),
    *("tokenizer*", "tekken.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "*_tokens.json", "*_map.json"),
)


def default_device() -> torch.device:
    """Returns the current GPU if there is one, and otherwise the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def gpu_memory(share: float) -> int | None:
    """Returns `share` of the first GPU's total memory in bytes, or None if this process sees no GPU."""
    return int(torch.cuda.get_device_properties(0).total_memory * share) if torch.cuda.is_available() else None


def first_line(error: Exception | str) -> str:
    """Returns the first line of a library's error. The rest is often advice that does not apply to our users."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def path_mistake(path: str, error: Exception) -> str | None:
    """Explains the error from reading a model's config, with a remedy, if it comes from a usual mistake.

    The libraries' own messages take a mistyped folder for a hub name, and a missing config for an incomplete one.
    """
    cause = error.__context__
    if isinstance(error, HFValidationError) or isinstance(cause, HFValidationError):
        return "there is no such folder: check the path"
    if os.path.isdir(path) and not os.path.isfile(os.path.join(path, "config.json")):
        return "it has no config.json: give a Hugging Face folder. `python -m verl.model_merger` makes one from shards"
    if isinstance(cause, json.JSONDecodeError | UnicodeDecodeError):
        return f"its config is not valid JSON ({cause}): give a config.json in UTF-8, without a byte order mark"
    return None


def read_config(path: str) -> Any:
    """Reads the config of a folder or hub name, quantized or not. Raises SettingError if it is missing or malformed."""
    try:
        return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise SettingError(f"cannot read the model {path}: {path_mistake(path, error) or first_line(error)}") from None
    except Exception as error:  # each config class fails in its own way
        raise SettingError(f"the config.json of {path} is malformed: {' '.join(str(error).split())}") from None


def load_config(path: str) -> Any:
    """Reads a config like `read_config`, and also raises SettingError if the checkpoint is quantized."""
    check_unquantized(config := read_config(path))
    return config


def model_files(path: str) -> list[Path]:
    """The local files that loading a model from this folder or hub name may read."""
    if os.path.isfile(path):
        return [Path(path)]
    read_config(path)  # raises a clear error if the model does not exist
    folder = Path(transformers.utils.cached_file(path, "config.json")).parent
    return [file for pattern in _MODEL_FILES for file in folder.glob(pattern)]


def load_skeleton(config: Any) -> Any:
    """Builds the `skeleton` of a user's config, and reports any failure as a SettingError."""
    try:
        return skeleton(config)
    except Exception as error:  # an incomplete config fails in many ways
        cause = first_line(error)
        raise SettingError(f"transformers cannot build a language model from the config: {cause}") from None


def load_tokenizer(path: str) -> Any | None:
    """Loads the tokenizer, or returns None if it is missing or needs remote code.

    In both cases transformers would silently build a wrong one. Raises SettingError if the files are unreadable.
    """
    files = ("tokenizer.json", "tokenizer_config.json")
    if not any(
        transformers.utils.cached_file(path, name, _raise_exceptions_for_missing_entries=False) for name in files
    ):
        return None
    try:
        if tokenizer_needs_remote_code(path):
            log.warn(f"the tokenizer of {path} needs remote code, so prompts must be token ids")
            return None
        return transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises plain Exception
        raise SettingError(f"cannot read the tokenizer of {path}: {first_line(error)}") from None


def lacks_tensor(name: str, unused: Collection[str]) -> str:
    """Describes a tensor that the checkpoint lacks. `unused` are its tensors for which transformers found no place."""
    first_expert = f".{'.'.join(name.split('.')[-5:-1])}.0."  # such as .layers.3.mlp.experts.0.
    if ".experts." in name and any(first_expert in stored for stored in unused):
        cause = f"transformers {transformers.__version__} cannot join this family's experts, stored one by one"
        return f"{cause}: use the release that saved the checkpoint, or a later one"
    return f"the checkpoint lacks {name}"


def load_model(path: str, /, **arguments: Any) -> Any:
    """Loads a frozen model onto the default device, passing `arguments` to `from_pretrained`.

    Raises SettingError if loading fails, or if a tensor is missing or not finite.
    """
    transformers.logging.disable_progress_bar()
    # Newer releases would fetch kernels from the hub.
    settings = {"dtype": torch.bfloat16, "use_kernels": False, **arguments, "output_loading_info": True}
    kind = auto_class(load_config(path))
    try:
        model, loading = kind.from_pretrained(path, **settings)
    except Exception as error:  # a bad argument or file fails in many ways
        given = f" with {', '.join(arguments)}" if arguments else ""
        raise SettingError(f"transformers cannot load {path}{given}: {first_line(error)}") from None
    # transformers initializes missing tensors at random, and only warns.
    if missing := loading["missing_keys"]:
        raise SettingError(f"{path}: {lacks_tensor(min(missing), loading['unexpected_keys'])}")
    model = model.to(default_device()).requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not is_finite(tensor):
            raise SettingError(
                f"{path}: {name} holds a NaN or an infinity: use a checkpoint from before the divergence"
            )
    return model
