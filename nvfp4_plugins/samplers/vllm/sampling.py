"""A shorter path through the sampler of vLLM's V1 runner, for the requests that trainers send.

vLLM launches a dozen kernels to draw a token and find its log-probability and rank, a fifth of the worker's CPU time in
a decode step. Batches with greedy or seeded requests, or that ask for top log-probabilities, still take that path.
"""

from typing import Any

from torch import Tensor
from vllm.v1.outputs import LogprobsTensors, SamplerOutput
from vllm.v1.sample.ops import topk_topp_sampler

from ...ops.draw import draw
from ...patch_points import wraps


def _is_plain(batch: Any) -> bool:
    return batch.all_random and batch.max_num_logprobs == 0 and not batch.generators and not batch.logprob_token_ids


def draw_in_one_launch(sampler: Any) -> None:
    """Makes this `Sampler` draw with one kernel, if its mode is `processed_logprobs`."""
    if sampler.logprobs_mode != "processed_logprobs":
        return

    @wraps(sampler, "forward")
    def forward(own: Any, logits: Tensor, sampling_metadata: Any, *arguments: Any, **options: Any) -> Any:
        batch = sampling_metadata
        if arguments or options or not _is_plain(batch):
            return own(logits, batch, *arguments, **options)
        logits = sampler.apply_logits_processors(logits.float(), batch, False)
        logits = sampler.apply_temperature(logits, batch.temperature, True)
        for processor in batch.logitsprocs.argmax_invariant:
            logits = processor.apply(logits)
        tokens, logprobs, ranks = draw(topk_topp_sampler.apply_top_k_top_p(logits, batch.top_k, batch.top_p))
        return SamplerOutput(tokens[:, None], LogprobsTensors(tokens[:, None], logprobs[:, None], ranks))
