"""A vLLM engine driven by this process, for diagnosis. It sets environment variables, so it needs its own process."""

import multiprocessing.util
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ... import record
from ...errors import SettingError
from ...models.loading import read_config
from ...ops.experts import PackedExperts
from ...spec import ExecutionSpec
from ..frozen import Recording, Sample, refuse_other_splits
from .patch_points import has_v1_runner
from .probe import Probe, answer

_SEQUENCES = 256
_DEFAULT_ENVIRONMENT = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


class Sampler:
    """A `FrozenSampler` on vLLM, on GPUs or on the CPU. A single rank runs inside this process."""

    def __init__(
        self, path: str, spec: ExecutionSpec | None, longest: int, seed: int, arguments: Mapping[str, Any]
    ) -> None:
        """`arguments` go to `vllm.LLM`."""
        refuse_other_splits(arguments, "data_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")
        self.ranks = arguments.get("tensor_parallel_size", 1)
        settings: dict[str, Any] = {
            "dtype": "bfloat16",
            "seed": seed,
            "max_model_len": longest,
            "skip_tokenizer_init": True,
            "logprobs_mode": "processed_logprobs",
            "max_num_seqs": _SEQUENCES,
            "use_tqdm_on_load": False,
        }
        # A recording must switch CUDA graphs off for a while, which the V2 model runner cannot do.
        pinned = {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            **({"VLLM_USE_V2_MODEL_RUNNER": "0"} if has_v1_runner() else {}),
        }
        # A fork cannot use CUDA once this process has looked for a GPU.
        pinned |= {} if self.ranks == 1 else {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        settings |= {} if has_v1_runner() else {"enforce_eager": True}
        if not torch.cuda.is_available():
            from ...standins.environment import VLLM_ON_CPU

            if spec is None and self.ranks != 1 and arguments.get("enable_expert_parallel"):
                raise SettingError("its own BF16 experts need GPUs for expert parallelism: drop enable_expert_parallel")
            pinned |= VLLM_ON_CPU
            settings |= {"enforce_eager": True, "max_num_batched_tokens": 2048}
        os.environ.update({**_DEFAULT_ENVIRONMENT, **os.environ, **pinned})
        if not torch.cuda.is_available():  # after the variables, as reading a config can import Triton
            settings |= {"kv_cache_memory_bytes": _cache_bytes(path, longest)}
        if spec is not None:
            settings |= {"quantization": record.METHOD, "hf_overrides": {record.KEY: record.make_record(spec)}}
            settings |= {"enforce_eager": True} if spec.reference_only else {}

        from vllm import LLM

        try:
            self._llm = LLM(path, **(settings | dict(arguments)))
        except Exception as error:
            if "WorkerProc initialization failed" not in str(error):  # vLLM has no class for this error
                raise
            raise SettingError("one of its ranks could not start: its log above says why") from None
        if self.ranks != 1:
            # Without this, vLLM takes the end of its workers at exit for a crash.
            multiprocessing.util.Finalize(None, self._llm.llm_engine.engine_core.shutdown, exitpriority=0)
        self.spec = spec and self.on_ranks(Probe.spec)[0]

    def on_ranks(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Calls `function(probe, *arguments)` with each rank's `Probe`, and returns the results by rank."""
        return self._llm.collective_rpc(answer, args=(function, *arguments))

    def generate(self, prompts: list[list[int]], tokens: int, temperature: float) -> list[Sample]:
        from vllm import SamplingParams

        settings = SamplingParams(
            max_tokens=tokens, temperature=temperature, logprobs=0, ignore_eos=True, detokenize=False
        )
        outputs = self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
        return [
            Sample(
                prompt, list(out.token_ids), [step[token].logprob for token, step in zip(out.token_ids, out.logprobs)]
            )
            for prompt, out in zip(prompts, (output.outputs[0] for output in outputs))
        ]

    def experts(self, layer: int) -> list[PackedExperts] | None:
        shares = self.on_ranks(Probe.experts, layer)
        return shares if all(shares) else None

    def start_recording(self, tokens: int, rows: int) -> None:
        self._llm.reset_prefix_cache()
        self.on_ranks(Probe.start_recording, tokens, rows)

    def stop_recording(self) -> list[dict[int, Recording]]:
        return self.on_ranks(Probe.stop_recording)


def _cache_bytes(path: str, longest: int) -> int:
    """Returns room for a whole batch in the CPU's KV cache, up to 2 GiB. Clearing that much would take seconds."""
    text = read_config(path).get_text_config()
    width = max(text.hidden_size, text.num_attention_heads * (getattr(text, "head_dim", None) or 0))
    per_token = text.num_hidden_layers * 2 * width * torch.bfloat16.itemsize
    return min(2 << 30, max(64 << 20, per_token * _SEQUENCES * (longest + 128)))  # a page holds 128 tokens
