"""A vLLM engine inside this process, for diagnosis. It sets environment variables, so give it a process of its own."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ... import record
from ...errors import SettingError
from ...models.layout import layer_index
from ...ops.experts import PackedExperts
from ...spec import ExecutionSpec
from ..frozen import Sample, Watcher
from .seams import has_v1_runner

_DEFAULT_ENVIRONMENT = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


class Sampler:
    """A `FrozenSampler` on vLLM, on one GPU or on the CPU."""

    def __init__(
        self, path: str, spec: ExecutionSpec | None, longest: int, seed: int, arguments: Mapping[str, Any]
    ) -> None:
        """`arguments` go to `vllm.LLM`."""
        settings: dict[str, Any] = {
            "dtype": "bfloat16",
            "seed": seed,
            "max_model_len": longest,
            "skip_tokenizer_init": True,
            "logprobs_mode": "processed_logprobs",
            "max_num_seqs": 256,
            "use_tqdm_on_load": False,
        }
        # `watching` must switch CUDA graphs off for a while, which the V2 model runner cannot do.
        pinned = {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            **({"VLLM_USE_V2_MODEL_RUNNER": "0"} if has_v1_runner() else {}),
        }
        settings |= {} if has_v1_runner() else {"enforce_eager": True}
        if not torch.cuda.is_available():
            from ...standins.environment import VLLM_ON_CPU

            pinned |= VLLM_ON_CPU
            settings |= {"enforce_eager": True, "kv_cache_memory_bytes": 2 << 30, "max_num_batched_tokens": 2048}
        os.environ.update({**_DEFAULT_ENVIRONMENT, **os.environ, **pinned})
        if spec is not None:
            settings |= {"quantization": record.METHOD, "hf_overrides": {record.KEY: record.make_record(spec)}}
            settings |= {"enforce_eager": True} if spec.reference_only else {}
        if arguments.get("tensor_parallel_size", 1) != 1:
            raise SettingError("the diagnosis needs the whole sampler on one GPU: drop tensor_parallel_size")

        from vllm import LLM

        self._llm = LLM(path, **(settings | dict(arguments)))
        self._worker = self._llm.collective_rpc(lambda worker: worker)[0]
        self.spec = spec and self._worker.vllm_config.quant_config.spec
        self._layers = {
            index: module
            for name, module in self._worker.get_model().named_modules()
            if hasattr(module, "w13_weight") and (index := layer_index(name)) is not None
        }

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

    def experts(self, layer: int) -> PackedExperts | None:
        module = self._layers[layer]
        if self.spec is not None:
            return module.nvfp4_store.packed()
        # vLLM's other backends shuffle the weights, and gpt-oss, which has biases, interleaves them.
        plain = module.quant_method.unquantized_backend.name in ("TRITON", "CPU") and not module.moe_config.has_bias
        return PackedExperts(module.w13_weight, module.w2_weight, ExecutionSpec().unquantized()) if plain else None

    @contextlib.contextmanager
    def watching(self, watcher: Watcher) -> Iterator[None]:
        self._llm.reset_prefix_cache()
        with contextlib.ExitStack() as patches:
            # A replayed graph calls no Python. Without keys the dispatcher runs the same kernels eagerly.
            if has_v1_runner():
                dispatcher = self._worker.model_runner.cudagraph_dispatcher
                patches.enter_context(mock.patch.object(dispatcher, "keys_initialized", False))
            for index, module in self._layers.items():
                for name, wrapper in _wrappers(index, module, watcher).items():
                    patches.enter_context(mock.patch.object(module, name, wrapper))
            yield


def _wrappers(index: int, module: Any, watcher: Watcher) -> dict[str, Any]:
    """Returns wrappers that report the experts' calls, by method name. Stock kernels' inputs are copied first."""
    if not hasattr(module, "forward_modular"):
        forward = module.forward

        def strict(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            watcher(index, x, ids, weights, output := forward(x, ids, weights))
            return output

        return {"forward": strict}
    forward_modular, forward_monolithic = module.forward_modular, module.forward_monolithic

    def modular(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **rest: Any) -> Tensor:
        watcher(index, x.clone(), topk_ids, topk_weights, output := forward_modular(x, topk_weights, topk_ids, **rest))
        return output

    def monolithic(x: Tensor, router_logits: Tensor, **rest: Any) -> Tensor:
        from vllm.model_executor.layers.fused_moe.cpu_fused_moe import select_experts

        # A monolithic kernel routes internally, so vLLM's PyTorch router recomputes what it chose.
        routing = ("top_k", "use_grouped_topk", "renormalize", "topk_group", "num_expert_group", "scoring_func")
        routing += ("custom_routing_function", "routed_scaling_factor", "e_score_correction_bias")  # type: ignore[assignment]
        weights, ids = select_experts(x, router_logits, **{name: getattr(module, name) for name in routing})
        watcher(index, x.clone(), ids, weights, output := forward_monolithic(x, router_logits, **rest))
        return output

    return {"forward_modular": modular, "forward_monolithic": monolithic}
