"""Connects an engine's model to the weight sync."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

from .. import record
from ..errors import SettingError
from ..models.layout import checkpoint_names, skeleton
from ..ranks import Ranks
from ..sync.checkpoint import CheckpointLoader
from ..sync.receiver import Receiver, Tensors
from ..sync.store import ExpertStore
from ..sync.updates import Updates
from .strict import StrictModel


def expert_stores(model: Any) -> list[ExpertStore]:
    return [module.nvfp4_store for module in model.modules() if hasattr(module, "nvfp4_store")]


def dense_parameters(model: Any) -> dict[str, Tensor]:
    packed = {id(tensor) for store in expert_stores(model) for tensor in store.parts().values()}
    return {name: parameter for name, parameter in model.named_parameters() if id(parameter) not in packed}


def connect(model: Any, ranks: Ranks, load_dense: Callable[[Tensors], set[str]]) -> Updates:
    """`load_dense` is the loader of the engine's own models. It returns the parameters that it wrote."""
    if not (stores := expert_stores(model)):
        raise SettingError(f"the engine's {type(model).__name__} has no expert layer that {record.METHOD} can quantize")
    spec, strict = record.read_record(getattr(model.config, record.KEY)), isinstance(model, StrictModel)
    load_dense = model.load_dense if strict else load_dense

    def make_loader() -> CheckpointLoader:
        if strict:
            return model.checkpoint
        # Engines have config classes of their own, which transformers builds no model from.
        settings = model.config.to_dict()
        config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
        return CheckpointLoader(checkpoint_names(skeleton(config), spec).values(), stores, load_dense)

    dense = dense_parameters(model)
    receiver = Receiver(spec, stores, load_dense, set(dense), next(iter(dense.values())).device)
    print(f"nvfp4: sampler rank {ranks.rank} runs spec {spec.fingerprint}", flush=True)
    return Updates(receiver, make_loader, ranks)
