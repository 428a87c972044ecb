"""The CUDA graphs of a strict engine: full graphs for decoding, and separate ones for prefill and mixed batches.

vLLM has no mode for that. Its `FULL` would run decoding through the mixed graphs, whose prefill kernel is then idle,
and its piecewise graphs need torch.compile. So we take `FULL_DECODE_ONLY`, and add the mixed graphs to it.
"""

from typing import Any

from vllm.config import CUDAGraphMode

from ...patch_points import wraps
from .patch_points import has_v1_runner

_LARGEST, _STEP = 2048, 128
"""The largest graph and the coarse step, in tokens. A larger batch takes longer to run than to launch."""


def configure(config: Any) -> None:
    """Sets the graph mode and the capture sizes before vLLM fills in its own. Sizes that the user chose are kept."""
    compilation, scheduler = config.compilation_config, config.scheduler_config
    if compilation.cudagraph_mode == CUDAGraphMode.NONE:
        return
    compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    chosen = compilation.cudagraph_capture_sizes, compilation.max_cudagraph_capture_size
    if has_v1_runner() and not config.model_config.enforce_eager and chosen == (None, None):
        compilation.cudagraph_capture_sizes = capture_sizes(scheduler.max_num_seqs, scheduler.max_num_batched_tokens)


def capture_sizes(sequences: int, tokens: int) -> list[int]:
    """Returns the token counts to capture: fine steps up to the largest decode batch, and coarse ones beyond.

    Coarse steps cost little, as padding tokens read no expert's weights.
    """
    largest = min(tokens, _LARGEST)
    fine = [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, 512, 16)) if size < sequences]
    return sorted(size for size in {*fine, sequences, *range(_STEP, largest, _STEP), largest} if size <= largest)


def add_mixed_batches(dispatcher: Any) -> None:
    """Makes the V1 model runner capture a mixed graph of each size too, and replay it."""

    @wraps(dispatcher, "initialize_cudagraph_keys")
    def initialize(own: Any, mode: CUDAGraphMode, *arguments: Any, **keywords: Any) -> None:
        own(mode, *arguments, **keywords)
        if mode == CUDAGraphMode.FULL_DECODE_ONLY:
            # One token is always a decoding batch.
            for size in set(dispatcher.compilation_config.cudagraph_capture_sizes) - {1}:
                batch = dispatcher._create_padded_batch_descriptor(size, False, False)
                dispatcher.add_cudagraph_key(CUDAGraphMode.FULL, batch)
