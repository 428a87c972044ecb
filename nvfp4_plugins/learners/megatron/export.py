"""Presents a Megatron model to an exporter as the state dict of its twin, the equivalent transformers model."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, distributed, nn

from ...decoder.blocks import Experts
from ...decoder.mtp import Mtp
from ...errors import SettingError
from ...models.layout import PROJECTIONS, checkpoint_names, expert_modules
from ...spec import ExecutionSpec
from ...sync.sender import Share
from .experts import expert_weights, moe_layers
from .mtp import first_moe


class State(Mapping[str, Tensor | Share]):
    """A lazy state dict. Reading a value is a collective call, so all ranks must read in the same order.

    Experts stay on their ranks until they are packed. Megatron-Bridge gathers and converts the rest.
    """

    def __init__(self, chunks: Sequence[nn.Module], twin: nn.Module, bridge: Any, mtp: Mtp | None = None) -> None:
        """With `mtp`, the state also has that multi-token prediction layer, under its checkpoint names."""
        self._chunks, self._bridge, self._layers = chunks, bridge, moe_layers(chunks)
        if mtp and (moe := first_moe(chunks)):
            self._layers[mtp.stored_index] = moe
        self._pipeline = parallel_state.get_pipeline_model_parallel_group()
        stages: list[Any] = [None] * self._pipeline.size()
        distributed.all_gather_object(stages, list(self._layers), self._pipeline)
        self._stages = {index: stage for stage, indices in enumerate(stages) for index in indices}
        modules = expert_modules(twin)
        if differing := sorted(self._stages.keys() ^ {*modules, *([mtp.stored_index] if mtp else [])}):
            raise SettingError(
                f"Megatron and the model's config disagree on whether layer {differing[0]} has experts: "
                "remove the overrides that change the model"
            )
        self._experts = {
            f"{name}.{projection}": (index, projection, getattr(module, projection).shape)
            for index, (name, module) in modules.items()
            for projection in PROJECTIONS
        }

        self._dense = checkpoint_names(twin, ExecutionSpec().unquantized())
        if mtp:
            self._add(mtp)
        self._tasks = {name: task for task in bridge.get_conversion_tasks(chunks) if task for name in _outputs(task)}
        if missing := sorted(set(self._dense.values()) - self._tasks.keys()):
            raise SettingError(f"Megatron-Bridge does not export {missing[0]}: use FSDP for this model")
        # One task can give several tensors, such as Q, K and V.
        self._converted: dict[str, Tensor] = {}
        self._wanted: dict[range, list[range]] = {}

    def _add(self, mtp: Mtp) -> None:
        for path, block in mtp.walk():
            for part, shape in block.tensors().items():
                name = mtp.stored_name(f"{path}.{part}")
                if isinstance(block, Experts):
                    self._experts[name] = mtp.stored_index, part, torch.Size(shape)
                else:
                    self._dense[name] = name

    def __iter__(self) -> Iterator[str]:
        return iter([*self._experts, *self._dense])

    def __len__(self) -> int:
        return len(self._experts) + len(self._dense)

    @torch.no_grad()
    def __getitem__(self, name: str) -> Tensor | Share:
        if name in self._experts:
            return self._share(*self._experts[name])
        name = self._dense[name]
        if name not in self._converted:
            tasks = {"conversion_tasks": [self._tasks[name]], "merge_adapter_weights": False}
            self._converted = dict(self._bridge.export_hf_weights(self._chunks, show_progress=False, **tasks))
        return self._converted.pop(name)

    def _share(self, index: int, projection: str, shape: torch.Size) -> Share:
        layer = self._layers.get(index)
        own = torch.stack(expert_weights(layer, projection)) if layer else torch.empty(0, *shape[1:])
        return Share(own, functools.partial(self._gather, index, shape[0]))

    def _gather(self, index: int, experts: int, part: Tensor, wanted: range | None = None) -> Tensor:
        whole, wanted = part.new_empty(experts, *part.shape[1:]), wanted or range(experts)
        if index in self._layers:
            distributed.all_gather_into_tensor(whole, part, self._layers[index].ep_group)
        # The stages are usually on different nodes, so only the experts that one of them wants cross over.
        for each in [wanted] if len(wanted) == experts else self._wanted_by_stages(wanted):
            distributed.broadcast(whole[each.start : each.stop], group=self._pipeline, group_src=self._stages[index])
        return whole[wanted.start : wanted.stop]

    def _wanted_by_stages(self, own: range) -> list[range]:
        """Returns the distinct ranges of experts that this rank and its peers in the other stages want."""
        if own not in self._wanted:
            stages: list[Any] = [None] * self._pipeline.size()
            distributed.all_gather_object(stages, own, self._pipeline)
            self._wanted[own] = list(dict.fromkeys(stages))
        return self._wanted[own]


def _outputs(task: Any) -> list[str]:
    names = task.mapping.hf_param
    return [names] if isinstance(names, str) else list(names.values())
