"""Converts a transformers model in place to run under a spec, without changing its parameters or state dict."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .. import log, record
from ..decoder import obstacles
from ..decoder.families import describe
from ..errors import SettingError
from ..ops.experts import experts
from ..spec import ExecutionSpec
from . import strict
from .alignment import resolve_alignment
from .experts import operands
from .layout import expert_modules, find_experts, layer_count

IMPLEMENTATION = "nvfp4"
Model = TypeVar("Model", bound=nn.Module)


def _experts_forward(module: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    # transformers selects the implementation per config, so each layer's own spec is stored on its module.
    if not hasattr(module, "nvfp4_spec"):
        raise SettingError("this model was built from a converted model's config: call convert(model, spec) on it too")
    return experts(hidden, top_k_index, top_k_weights, *operands(module, module.nvfp4_spec))


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _experts_forward)


def _check_implementation(module: Any, inputs: Any) -> None:
    # The config can change after the conversion, also through another model that shares it.
    if (found := module.config._experts_implementation) != IMPLEMENTATION:
        raise SettingError(
            f"the experts would run in BF16, as the config's experts_implementation became {found!r} after the "
            "conversion: call convert(model, spec) again"
        )


def convert(model: Model, spec: ExecutionSpec | None = None) -> Model:
    """Converts the model in place and returns it. The spec defaults to the one in the config, or else `default`.

    `model.config.nvfp4` then records the spec with its alignment resolved, and `save_pretrained` keeps that. Raises
    SettingError if the model cannot run under the spec.
    """
    config: Any = model.config
    asked = spec or record.recorded_spec(config) or ExecutionSpec()
    layers = find_experts(model, asked)
    if any(parameter.dtype == torch.float16 for parameter in model.parameters()):
        raise SettingError("the model is in FP16: load it with dtype=torch.bfloat16")
    spec, line = resolve_alignment(asked, config)
    if spec.alignment == "strict":
        description = describe(config)
        spec, line = resolve_alignment(asked, config, obstacles.in_model(description, model))
    fell_back = (asked.alignment, spec.alignment) == ("auto", "experts")
    log.logger.log(logging.WARNING if fell_back else logging.DEBUG, line)

    restore(model)
    for index, (_, module) in layers.items():
        module.nvfp4_spec = spec.for_layer(index, layer_count(config))
        module.config._experts_implementation = IMPLEMENTATION
        module.nvfp4_check = module.register_forward_pre_hook(_check_implementation)
    if spec.alignment == "strict":
        strict.install(model, description, spec.kv_cache == "int8")
    setattr(config, record.KEY, record.make_record(spec))
    return model


@contextlib.contextmanager
def experts_with(model: nn.Module, **changes: Any) -> Iterator[None]:
    """Context manager: runs a converted model's experts with these fields of their spec changed."""
    specs: dict[Any, Any] = {module: module.nvfp4_spec for module in model.modules() if "nvfp4_spec" in vars(module)}
    for module, spec in specs.items():
        module.nvfp4_spec = spec.replace(**changes)
    try:
        yield
    finally:
        for module, spec in specs.items():
            module.nvfp4_spec = spec


def restore(model: Any) -> None:
    """Undoes `convert`, so that the model runs transformers' own operations again."""
    strict.remove(model)
    vars(model.config).pop(record.KEY, None)
    for _, module in expert_modules(model).values():
        if vars(module).pop("nvfp4_spec", None):
            vars(module).pop("nvfp4_check").remove()
            module.config._experts_implementation = model.get_correct_experts_implementation(None)
