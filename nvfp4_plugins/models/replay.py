"""Makes a transformers model route its tokens as a sampler did.

Training forces only the router's choice, with `Replay`, so that the router still gets gradients. A diagnosis must hold
the routers' weights fixed too, in strict models as well, so `recorded_routes` replaces the experts' inputs.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import SettingError
from .layout import expert_modules


class _ForcedChoice(TorchFunctionMode):
    """Overrides the router's top-k with given ids. The family's own code then computes their weights and gradients."""

    def __init__(self, ids: Tensor, known: Tensor, experts: int) -> None:
        super().__init__()
        self._ids, self._known, self._experts, self.used = ids, known, experts, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_choice = function in (torch.topk, Tensor.topk) and args[0].shape == (len(self._ids), self._experts)
        if not is_choice or result.indices.shape != self._ids.shape:
            return result
        self.used, ids = True, torch.where(self._known[:, None], self._ids, result.indices)
        return torch.return_types.topk((args[0].gather(-1, ids), ids))


class Replay:
    """Wraps a model's MoE blocks so that they replay given routes.

    Set `routes` before a forward pass, and keep them until the backward pass has recomputed the layers.
    """

    def __init__(self, model: Any) -> None:
        self.routes: Tensor | None = None
        """Expert ids [tokens, layers, top_k], in the flattened input's order. A token with id -1 is routed normally."""
        for index, (name, experts) in expert_modules(model).items():
            block = model.get_submodule(name.rpartition(".")[0])
            block.forward = functools.partial(self._forward, block.forward, index, len(experts.down_proj))

    def _forward(self, forward: Any, layer: int, experts: int, *arguments: Any, **keywords: Any) -> Any:
        if self.routes is None:
            return forward(*arguments, **keywords)
        ids = self.routes[:, layer].long()
        with _ForcedChoice(ids, (ids >= 0).all(-1), experts) as choice:
            output = forward(*arguments, **keywords)
        if not choice.used:
            raise SettingError(
                f"the sampler's routes do not fit the router of layer {layer}: switch routing replay off"
            )
        return output


@contextlib.contextmanager
def recorded_routes(model: Any, routes: Mapping[int, Sequence[tuple[Tensor, Tensor]]]) -> Iterator[None]:
    """Context manager: gives a token its recorded ids and weights wherever the model chooses another set of experts.

    `routes` has, for each layer, the ids and weights [length, top_k] of each row of a right-padded batch.
    """

    def replace(layer: int, module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, index, own = inputs
        index, own = (x.clone().view(len(routes[layer]), -1, x.shape[1]) for x in (index, own))
        for row, (ids, theirs) in enumerate(routes[layer]):
            ids, theirs = ids.to(index), theirs.to(own)
            other = flipped(index[row, : len(ids)], ids)
            index[row, : len(ids)][other], own[row, : len(ids)][other] = ids[other], theirs[other]
        return hidden, index.flatten(0, 1), own.flatten(0, 1)

    with contextlib.ExitStack() as hooks:
        for layer, (_, module) in expert_modules(model).items():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(replace, layer)))
        yield


def flipped(ours: Tensor, theirs: Tensor) -> Tensor:
    """Returns bool [tokens] on the CPU: whether two routings [tokens, top_k] choose different sets of experts."""
    return (ours.sort(-1).values.cpu() != theirs.sort(-1).values.cpu()).any(-1)
