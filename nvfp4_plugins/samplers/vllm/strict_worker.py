"""vLLM's worker, with the strict truncation and log-softmax in its sampler."""

from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from ...ops.strict import log_softmax
from ...ops.truncation import truncate
from ...patch_points import require_patch_points
from . import graphs, patch_points, rows
from .drafter import SuffixDrafter
from .sync import take_over_loading

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


def _normalize(module: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return output[0], log_softmax(output[1])


def _min_p(processor: Any, logits: Tensor) -> Tensor:
    return truncate(logits, min_p=processor.min_p[:, 0]) if processor.min_p_count else logits


def _change_v1(sampler: Any) -> None:
    from vllm.v1.sample.logits_processor.builtin import MinPLogitsProcessor
    from vllm.v1.sample.ops import topk_topp_sampler

    from .sampling import draw_in_one_launch

    MinPLogitsProcessor.apply, topk_topp_sampler.apply_top_k_top_p = _min_p, truncate
    sampler.compute_logprobs = log_softmax
    if sampler.topk_topp_sampler.logprobs_mode == "processed_logprobs":
        sampler.topk_topp_sampler.logprobs_mode = "processed_logits"
        sampler.topk_topp_sampler.register_forward_hook(_normalize)
    draw_in_one_launch(sampler)


def _speculate(runner: Any) -> None:
    from .hybrid_drafts import keep_states_in_place
    from .late_drafts import LateDrafts
    from .speculation import verify_by_drawing

    require_patch_points("vllm", patch_points.RELEASES, patch_points.SPECULATION)
    verify_by_drawing(runner.rejection_sampler)
    rows.share_decode_graphs(runner)
    if runner.model_config.is_hybrid:
        keep_states_in_place(runner)
    if isinstance(runner.drafter, SuffixDrafter):
        runner.drafter.follow(runner)
        if runner.use_async_scheduling:
            LateDrafts(runner, runner.drafter.drafts)


def _draft_with_mtp(runner: Any) -> None:
    require_patch_points("vllm", patch_points.RELEASES, patch_points.MTP)
    from .mtp import MtpProposer

    runner.drafter = MtpProposer(runner.vllm_config, runner.device, runner)


def _divide(logits: Tensor, requests: Tensor, temperatures: Tensor) -> None:
    """Divides the logits by the temperatures in place. vLLM's own kernel uses an approximate division."""
    own = temperatures[requests, None]
    logits.div_(torch.where(own == 0, 1, own))


def _change_v2() -> None:
    from vllm.v1.worker.gpu.sample import logprob, sampler, states

    logprob.compute_token_logprobs = lambda logits, ids: log_softmax(logits).gather(1, ids.long())
    states.apply_temperature = _divide
    states.apply_min_p = lambda logits, requests, min_p: truncate(logits, min_p=min_p[requests])
    states.apply_top_k_top_p = sampler.apply_top_k_top_p = truncate


class StrictWorker(Worker):
    """Patches the sampler of the V1 or V2 model runner, once the model is loaded."""

    def load_model(self, **options: Any) -> None:
        take_over_loading(self.load_config)
        if self.speculative_config and self.speculative_config.method == "mtp":
            _draft_with_mtp(self.model_runner)
        super().load_model(**options)
        if hasattr(self.model_runner.sampler, "topk_topp_sampler"):
            _change_v1(self.model_runner.sampler)
            graphs.add_mixed_batches(self.model_runner.cudagraph_dispatcher)
            if self.speculative_config:
                _speculate(self.model_runner)
        else:
            _change_v2()
