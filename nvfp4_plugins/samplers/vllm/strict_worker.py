"""vLLM's worker, with the strict log-softmax in its sampler."""

from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from ...ops.strict import log_softmax
from . import graphs
from .sync import take_over_loading

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


def _normalize(module: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return output[0], log_softmax(output[1])


def _change_v1(sampler: Any) -> None:
    sampler.compute_logprobs = log_softmax
    if sampler.topk_topp_sampler.logprobs_mode == "processed_logprobs":
        sampler.topk_topp_sampler.logprobs_mode = "processed_logits"
        sampler.topk_topp_sampler.register_forward_hook(_normalize)


def _divide(logits: Tensor, requests: Tensor, temperatures: Tensor) -> None:
    """vLLM's own kernel divides approximately."""
    own = temperatures[requests, None]
    logits.div_(torch.where(own == 0, 1, own))


def _change_v2() -> None:
    from vllm.v1.worker.gpu.sample import logprob, states

    logprob.compute_token_logprobs = lambda logits, ids: log_softmax(logits).gather(1, ids.long())
    states.apply_temperature = _divide


class StrictWorker(Worker):
    def load_model(self, **options: Any) -> None:
        take_over_loading(self.load_config)
        super().load_model(**options)
        if hasattr(self.model_runner.sampler, "topk_topp_sampler"):
            _change_v1(self.model_runner.sampler)
            graphs.add_mixed_batches(self.model_runner.cudagraph_dispatcher)
        else:
            _change_v2()
