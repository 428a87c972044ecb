"""Real vLLM in this process, fed by the plugin's own weight sync."""

import os

import torch
from task import is_correct

from nvfp4_plugins import record
from nvfp4_plugins.models.loading import default_device
from nvfp4_plugins.standins.environment import VLLM_ON_CPU
from nvfp4_plugins.sync.sender import Sender


class Sampler:
    def __init__(self, folder, spec, settings):
        gpu, sizes = default_device().type == "cuda", [settings.samples // 4, settings.samples]
        os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **({} if gpu else VLLM_ON_CPU)}
        from vllm import LLM

        from nvfp4_plugins.samplers.vllm.sync import receiver_of

        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sizes}
        self._llm = LLM(
            str(folder), quantization=record.METHOD, hf_overrides={record.KEY: record.make_record(spec)},
            use_tqdm_on_load=False, skip_tokenizer_init=True,
            logprobs_mode="processed_logprobs", enable_prefix_caching=False,
            max_model_len=64, max_num_seqs=settings.samples, max_num_batched_tokens=32 * settings.samples,
            kv_cache_memory_bytes=256 << 20, gpu_memory_utilization=0.01,
            enforce_eager=not gpu or bool(spec.reference_only),
            compilation_config={"mode": 0, "custom_ops": ["none"], **graphs},
        )  # fmt: skip
        self._receiver = self._llm.collective_rpc(receiver_of)[0]
        self._spec, self._length = spec, settings.task.response_length

    def follow(self, model):
        self._model, self._sender = model, Sender(model, self._spec)
        self.sync()

    def sync(self):
        version = (self._receiver.version or 0) + 1
        self._receiver.receive(self._sender(self._model.state_dict(), default_device(), 1 << 30, version))
        self._receiver.finish()

    def _generate(self, prompts, **options):
        from vllm import SamplingParams

        options = SamplingParams(max_tokens=self._length, ignore_eos=True, detokenize=False, **options)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts.tolist()]
        outputs = [result.outputs[0] for result in self._llm.generate(requests, options, use_tqdm=False)]
        return torch.tensor([output.token_ids for output in outputs]), outputs

    def rollout(self, prompts):
        """Responses at temperature 1, and their log-probabilities."""
        responses, outputs = self._generate(prompts, logprobs=0)
        logprobs = [[step[token].logprob for token, step in zip(out.token_ids, out.logprobs)] for out in outputs]
        return responses, torch.tensor(logprobs)

    def accuracy(self, prompts, solutions, temperature=1.0):
        return is_correct(self._generate(prompts, temperature=temperature)[0], solutions).mean().item()
