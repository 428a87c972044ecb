"""`nvfp4 dequantize`: BF16 master weights from a checkpoint that was published in a quantized form."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from ..checkpoints.decoders import check_library, decode
from ..checkpoints.files import read_weights
from ..checkpoints.published import read_published, remove_quantization
from ..checkpoints.tensors import Located
from ..errors import SettingError
from ..models.loading import load_config, load_skeleton
from ..models.remote_code import tokenizer_needs_remote_code
from .destination import copy_companions, write_json, write_shards
from .source import companions, locate
from .weights import release_memory

_RELEASE_EVERY = 64


class Masters:
    """A quantized checkpoint, opened for decoding to BF16 one tensor at a time."""

    def __init__(self, checkpoint: str) -> None:
        """Raises SettingError unless the decoded tensors would fill the config's model. No weight is read yet."""
        self.folder, model = locate(checkpoint)
        if not (self.folder / "config.json").is_file():
            raise SettingError(f"{self.folder} has no config.json: give a Hugging Face folder")
        if (published := read_published(str(self.folder))) is None:
            load_config(str(self.folder))
            raise SettingError(f"{checkpoint} has no quantization_config, so there is nothing to decode: use it as is")
        check_library(published.form)
        skeleton = load_skeleton(published.config)  # fails before any weights are downloaded
        decoded, kept = decode(published, read_weights(model, published.config))
        self._tensors = decoded | kept
        Located(skeleton, self._tensors)
        self._files, _ = companions(self.folder, nested=True)
        size = sum(2 * math.prod(entry.shape) for entry in decoded.values())
        self.description = f"{len(decoded):,} tensors from {published.form} into {size / 2**20:,.1f} MiB of BF16"

    def _read(self) -> Iterator[tuple[str, Tensor]]:
        # In the order of the layers, so that a loader finds an expert's matrices in one shard.
        names = sorted(self._tensors, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(8), name))
        for count, name in enumerate(tqdm(names, "writing", unit="tensor", leave=False, disable=None), 1):
            yield name, self._tensors[name].read()
            if count % _RELEASE_EVERY == 0:
                release_memory()

    def write(self, folder: Path) -> list[str]:
        """Writes the BF16 checkpoint into `folder`, and returns notes for the user."""
        write_json(folder / "model.safetensors.index.json", write_shards(folder, "model", self._read()))
        config = copy_companions(folder, self.folder, self._files)
        before = config["model_type"]
        remove_quantization(config)
        write_json(folder / "config.json", config)
        lines = []
        if before != (after := config["model_type"]):
            lines += [f"Its config.json names {after} for {before}, so that transformers loads it without remote code."]
        if tokenizer_needs_remote_code(str(folder)):
            lines += [
                "Its tokenizer gives wrong token ids without trust_remote_code. Outside training with nvfp4-plugins, "
                "that setting also needs a transformers later than 5.9, such as 5.15."
            ]
        return lines
