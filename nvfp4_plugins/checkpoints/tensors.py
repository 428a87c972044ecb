"""Finds each of a model's tensors in a checkpoint, with the renamings and conversions that transformers applies."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ..errors import SettingError
from ..models.loading import first_line, lacks_tensor
from ..sync.checkpoint import expert_matrix
from .files import Entry


class Located:
    """Maps a checkpoint's tensors to the model's own names. Raises SettingError if one is missing or misshapen."""

    def __init__(self, model: Any, stored: dict[str, Entry], *, own_names: bool = False) -> None:
        """`model` may be on the meta device. With `own_names`, `stored` is its state dict, as FSDP saves it."""
        self._model, self._stored, self._state = model, stored, model.state_dict()
        self.whole: dict[str, Entry] = {}
        self.by_expert: dict[str, list[list[str]]] = {}
        """For each weight that is stored per expert, the stored names of every expert's projections."""
        self.unused = set(stored)
        """The stored names that the model has no place for."""
        self.tied: dict[str, str] = model.get_expanded_tied_weights_keys(all_submodels=True)
        """Maps the name of each tied LM head to the name of its embedding."""

        transforms = [] if own_names else get_model_conversion_mapping(model)
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        for target, sources in self._group(transforms, converters).items():
            name, pattern = next(iter(sources.items()))
            if pattern is None:
                self.whole[target] = stored[name]
                self.unused.remove(name)
            elif (found := expert_matrix(name)) and found[0] is not None:
                self.by_expert[target] = self._pieces(target, sources)
            else:
                self.whole |= self._converted(target, sources, by_pattern[pattern])
                self.unused -= sources.keys()
        for head, embedding in self.tied.items():
            if head in self.whole:  # transformers takes whichever of the two was saved
                self.whole.setdefault(embedding, self.whole[head])
        for name, tensor in self._state.items():
            if name in self.whole:
                _check_shape(name, self.whole[name], *tensor.shape)
            elif name not in self.by_expert and name not in self.tied:
                raise SettingError(lacks_tensor(name, self.unused))

    def _group(self, transforms: list[Any], converters: list[Any]) -> dict[str, dict[str, str | None]]:
        """For each of the model's names, the stored names that lead to it, with the converter pattern each matched."""
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        groups: dict[str, dict[str, str | None]] = {}
        for name in sorted(self._stored, key=lambda name: (len(name), name)):  # puts expert 2 before expert 10
            for steps in ((renamings, converters), ([], [])):
                target, pattern = rename_source_key(name, *steps, self._model.base_model_prefix, self._state)
                if target in self._state:
                    groups.setdefault(target, {})[name] = pattern
                    break
        return groups

    def _pieces(self, target: str, sources: dict[str, str | None]) -> list[list[str]]:
        """Lists the stored names of each expert. They stay separate so that a reader can load one expert at a time."""
        experts, rows, width = self._state[target].shape
        module, _, projection = target.rpartition(".")
        parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        names = {expert_matrix(name): name for name in sources}

        def claim(expert: int, part: str) -> str:
            if (name := names.get((expert, part))) is None:
                raise SettingError(f"the checkpoint lacks {part} of expert {expert} in {module}")
            _check_shape(name, self._stored[name], rows // len(parts), width)
            self.unused.remove(name)
            return name

        return [[claim(expert, part) for part in parts] for expert in range(experts)]

    def _converted(self, target: str, sources: dict[str, str | None], converter: Any) -> dict[str, Entry]:
        """Runs one of transformers' converters: now on the meta device for the shapes, and again at each read."""

        def convert(read: Callable[[Entry], Tensor]) -> dict[str, Tensor]:
            fresh = copy.deepcopy(converter)
            for name, pattern in sources.items():
                fresh.add_tensor(target, name, pattern, read(self._stored[name]))
            results = fresh.convert(target, model=self._model, config=self._model.config)
            return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

        def result(name: str) -> Tensor:
            return convert(lambda entry: entry.read())[name]

        try:
            empty = convert(lambda entry: torch.empty(entry.shape, device="meta"))
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            raise SettingError(f"transformers cannot make {target} from {min(sources)}: {first_line(error)}") from None
        return {name: Entry(tuple(tensor.shape), functools.partial(result, name)) for name, tensor in empty.items()}


def _check_shape(name: str, entry: Entry, *shape: int) -> None:
    if entry.shape != shape:
        raise SettingError(f"{name} has shape {entry.shape}, but config.json says {shape}")
