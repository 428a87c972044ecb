"""vLLM's worker, with the strict log-softmax in its sampler."""

from typing import Any

from torch import Tensor
from vllm.platforms import current_platform

from ...errors import SettingError
from ...ops.strict import log_softmax

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


def _normalize(module: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return output[0], log_softmax(output[1])


class StrictWorker(Worker):
    def load_model(self, **options: Any) -> None:
        if self.use_v2_model_runner:
            raise SettingError("strict alignment needs vLLM's V1 model runner: unset VLLM_USE_V2_MODEL_RUNNER")
        super().load_model(**options)
        if self.load_config.load_format != "dummy":
            self.get_model().check_checkpoint_was_whole()

        sampler = self.model_runner.sampler
        sampler.compute_logprobs = log_softmax
        if sampler.topk_topp_sampler.logprobs_mode == "processed_logprobs":
            sampler.topk_topp_sampler.logprobs_mode = "processed_logits"
            sampler.topk_topp_sampler.register_forward_hook(_normalize)
