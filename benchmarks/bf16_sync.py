"""Makes stock verl, which sends its FP32 masters, send BF16 after every odd step. `model.external_lib` imports this."""

import itertools

from verl.workers.engine.fsdp import FSDPEngine

_export, _steps = FSDPEngine.get_per_tensor_param, itertools.count()


def _alternating(engine, *arguments, **keywords):
    if next(_steps) % 2 == 0:
        return _export(engine, *arguments, **keywords)
    # Cast whole layers, before verl gathers them and splits them by expert.
    state_dict = engine.module.state_dict
    engine.module.state_dict = lambda: {name: tensor.bfloat16() for name, tensor in state_dict().items()}
    try:
        return _export(engine, *arguments, **keywords)
    finally:
        del engine.module.state_dict


FSDPEngine.get_per_tensor_param = _alternating
