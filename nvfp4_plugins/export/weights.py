"""A checkpoint's tensors, checked against its model and handed out one at a time, as a sampler would hold them."""

import copy
import ctypes
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .. import log
from ..checkpoints.files import Entry
from ..checkpoints.tensors import Located
from ..errors import SettingError
from ..format import QuantizedTensor
from ..models.experts import from_gpt_oss, is_gpt_oss
from ..models.layout import PROJECTIONS, checkpoint_names, find_experts, layer_count, layer_index
from ..models.loading import default_device, load_skeleton
from ..models.unused import DRAFT_LAYERS, FREQUENCIES, Unused
from ..ops.experts import is_finite
from ..ops.quantize import quantize
from ..spec import ExecutionSpec
from .source import Source, companions

Matrix = QuantizedTensor | Tensor


class Weights:
    """A checkpoint to export under a spec. It reads, checks and quantizes one tensor at a time."""

    def __init__(self, source: Source, spec: ExecutionSpec) -> None:
        """Raises SettingError unless the checkpoint holds its model's tensors in their shapes, and no unknown ones."""
        self.source, self.spec = source, spec
        self.config_changes: dict[str, Any] = {}
        """New values for the config entries that no longer hold for the export."""
        self.model = load_skeleton(source.config)
        find_experts(self.model, spec)
        self._located = Located(self.model, source.tensors, own_names=source.own_names)
        self._leave_out(sorted(self._located.unused))
        if self._has_own_head():
            log.say("the LM head differs from the embedding, so the export keeps it and its config says untied")
            self.config_changes["tie_word_embeddings"] = False
            config = copy.deepcopy(source.config)
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            self.source, self.model = source._replace(config=config), load_skeleton(config)
        self.layers = find_experts(self.model, spec)
        self.names = checkpoint_names(self.model, spec)
        """Maps each dense tensor's name in the model to the name that engines load it by."""
        self._buffers = {name for name, _ in self.model.named_buffers()}
        self.files, folders = companions(source.folder)
        """The tokenizer, and the other files that are copied as they are."""
        if folders:
            log.say(f"leaving out the checkpoint's subfolders: {', '.join(folders)}")

    def _leave_out(self, names: list[str]) -> None:
        """Drops tensors that the model does not load. Raises SettingError unless the config shows them to be unused."""
        unused = Unused(self.model)
        # Some configs count one draft layer by default, so look for the projection that only such a layer has.
        doubtful = set(unused.draft_layers) - {layer_index(name) for name in names if name.endswith(".eh_proj.weight")}
        for name in names:
            if not unused.is_outside(name) and name.endswith(FREQUENCIES):
                unused.check_frequencies(name, self.source.tensors[name].read())
            elif not unused.is_outside(name) or (layer_index(name) in doubtful and "mtp" not in name):
                kind = type(self.model).__name__
                raise SettingError(f"the {kind} of config.json has no tensor {name}: give a policy's checkpoint")
        if names:
            log.say(f"leaving out {len(names)} tensors that the policy does not use, such as {names[0]}")
        text = self.source.config.get_text_config()
        self.config_changes |= {key: 0 for key in DRAFT_LAYERS if getattr(text, key, None)}

    def _has_own_head(self) -> bool:
        """Whether a tied head is stored with other values than the embedding. transformers then leaves it untied."""
        whole = self._located.whole
        return any(
            head in whole and not torch.equal(_bf16(whole[head], head), _bf16(whole[embedding], embedding))
            for head, embedding in self._located.tied.items()
        )

    def spec_of(self, layer: int) -> ExecutionSpec:
        return self.spec.for_layer(layer, layer_count(self.source.config))

    def each_layer(self, label: str) -> Iterator[int]:
        """Yields the MoE layers' indices with a progress bar, and releases memory after each."""
        for layer in tqdm(self.layers, label, unit="layer", leave=False, disable=None):
            yield layer
            release_memory()

    def dense(self, name: str) -> Tensor:
        """Reads a non-expert tensor: a parameter as BF16, a buffer in its own dtype. It must be finite."""
        entry = self._located.whole[name]
        return _finite(entry.read().contiguous(), name) if name in self._buffers else _bf16(entry, name)

    def dense_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each non-expert tensor under the name that engines load it by."""
        return ((saved, self.dense(name)) for name, saved in self.names.items())

    def masters(self, layer: int, projection: str) -> Iterator[Tensor]:
        """Yields each expert's master weight as BF16 [N, K]. None is a view, so each can be freed on its own."""
        name = f"{self.layers[layer][0]}.{projection}"
        if name in self._located.whole:
            fused = _floats(self._located.whole[name], name)
            if is_gpt_oss(self.layers[layer][1]):
                return (_finite(from_gpt_oss(matrix, projection)[0], name) for matrix in fused.split(1))
            return (_finite(matrix.to(torch.bfloat16, copy=True).contiguous(), name) for matrix in fused)
        pieces = self._located.by_expert[name]
        return (torch.cat([_bf16(self.source.tensors[part], part) for part in parts]) for parts in pieces)

    def matrices(self, layer: int) -> Iterator[tuple[int, str, Matrix]]:
        """Yields (expert, projection, matrix) on the CPU, with each matrix quantized as it was in training."""
        spec = self.spec_of(layer)
        for projection in PROJECTIONS:
            for expert, matrix in enumerate(self.masters(layer, projection)):
                if spec.weight_scale == "none":
                    yield expert, projection, matrix
                else:
                    parts = quantize(matrix.to(default_device()), spec.weight_scale, spec.four_over_six)
                    yield expert, projection, QuantizedTensor(*(part.cpu() for part in parts))


def release_memory() -> None:
    """Returns freed heap memory to the system. glibc would keep it, and the process would grow with every layer."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _floats(entry: Entry, name: str) -> Tensor:
    tensor = entry.read()
    if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise SettingError(f"{name} is {tensor.dtype}: use an unquantized checkpoint")
    return tensor


def _bf16(entry: Entry, name: str) -> Tensor:
    return _finite(_floats(entry, name).bfloat16().contiguous(), name)


def _finite(tensor: Tensor, name: str) -> Tensor:
    if not is_finite(tensor):
        raise SettingError(f"{name} holds a NaN or an infinity: export a checkpoint from before the divergence")
    return tensor
