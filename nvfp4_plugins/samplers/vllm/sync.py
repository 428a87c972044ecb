"""Connects a vLLM worker to the weight sync."""

from typing import Any

from ... import record
from ...errors import SettingError
from ...sync.receiver import Receiver
from ...sync.store import ExpertStore


def expert_stores(model: Any) -> list[ExpertStore]:
    return [module.nvfp4_store for module in model.modules() if hasattr(module, "nvfp4_store")]


def receiver_of(worker: Any) -> Receiver | None:
    """The worker's one receiver, or None if it does not run our method."""
    if worker.model_config.quantization != record.METHOD:
        return None
    if not hasattr(worker, "nvfp4_receiver"):
        model = worker.get_model()
        if not (stores := expert_stores(model)):
            raise SettingError(f"vLLM's {type(model).__name__} has no expert layer that {record.METHOD} can quantize")
        packed = {id(tensor) for store in stores for tensor in store.parts().values()}
        dense = {name for name, parameter in model.named_parameters() if id(parameter) not in packed}
        spec = worker.vllm_config.quant_config.spec
        worker.nvfp4_receiver = Receiver(spec, stores, model.load_weights, dense, worker.device)
    return worker.nvfp4_receiver
