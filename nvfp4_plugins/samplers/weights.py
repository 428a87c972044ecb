"""Connects an engine's model to the weight sync."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

from .. import log, record
from ..errors import SettingError
from ..models.layout import skeleton, transformers_config
from ..models.remote_code import drop_remote_code
from ..ranks import Ranks
from ..sync.manifest import Manifest
from ..sync.receiver import Receiver
from ..sync.store import ExpertStore
from ..sync.updates import Updates
from ..sync.writer import Tensors, Writer
from .strict import StrictModel

LoadDense = Callable[[Tensors], set[str]]


def expert_stores(model: Any) -> list[ExpertStore]:
    """Returns the store of each of the model's expert layers."""
    return [module.nvfp4_store for module in model.modules() if hasattr(module, "nvfp4_store")]


def dense_parameters(model: Any) -> dict[str, Tensor]:
    """Returns the model's parameters by name, except those that the expert stores hold."""
    packed = {id(tensor) for store in expert_stores(model) for tensor in store.parts().values()}
    return {name: parameter for name, parameter in model.named_parameters() if id(parameter) not in packed}


def engine_manifest(config: Any) -> Manifest:
    """Builds the manifest for an engine's config, which may be of a class that transformers cannot build from.

    Raises `SettingError` if transformers does not know the model type.
    """
    settings = transformers_config(record.as_trained(config)).to_dict()
    spec = record.read_record(getattr(config, record.KEY))
    drop_remote_code(settings)
    if (family := settings.pop("model_type")) not in transformers.CONFIG_MAPPING:
        raise SettingError(f"{record.METHOD} needs a model that transformers knows, and {family} is not one")
    return Manifest(skeleton(transformers.AutoConfig.for_model(family, **settings)), spec)


def _adapted(model: Any, manifest: Manifest, load: LoadDense) -> LoadDense:
    """Wraps an engine's loader, so that a tied parameter is loaded and reported alike in every engine."""
    by_id = {id(parameter): name for name, parameter in model.named_parameters()}
    first = {name: by_id[id(parameter)] for name, parameter in model.named_parameters(remove_duplicate=False)}
    # Some of SGLang's models keep a head of their own, whatever the config says.
    heads = {embedding: head for head, embedding in manifest.tied.items() if head in by_id.values()}

    def load_and_report(tensors: Tensors) -> set[str]:
        copies = [(heads[name], tensor) for name, tensor in tensors if name in heads]
        return {first.get(name, name) for name in load(tensors + copies)}

    return load_and_report


def connect(model: Any, ranks: Ranks, load_dense: LoadDense | None) -> Updates:
    """Builds the receiver for an engine's model. Raises `SettingError` if the model has no expert layer.

    `load_dense` is the loader of the engine's own models, and returns the names of the parameters that it wrote.
    """
    if not (stores := expert_stores(model)):
        raise SettingError(f"the engine's {type(model).__name__} has no expert layer that {record.METHOD} can quantize")
    if isinstance(model, StrictModel):
        manifest, load_dense = model.manifest, model.load_dense
    else:
        assert load_dense is not None
        manifest = engine_manifest(model.config)
    dense = dense_parameters(model)
    device = next(iter(stores[0].parts().values())).device
    writer = Writer(manifest, stores, _adapted(model, manifest, load_dense), set(dense), device)
    log.say(f"sampler rank {ranks.rank} runs spec {manifest.spec.fingerprint}")
    return Updates(Receiver(writer), ranks)
