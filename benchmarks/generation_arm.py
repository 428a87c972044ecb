"""One arm of `generation.py`: a vLLM engine with random weights, in a process of its own."""

import contextlib
import os
import tempfile
import time
import traceback
import zlib

import torch

from nvfp4_plugins import pack_experts
from nvfp4_plugins.format import named_parts
from nvfp4_plugins.samplers.weights import expert_stores

SETTLING_STEPS, TIMED_STEPS, REPEATS = 8, 24, 2
DECODE_STEPS = SETTLING_STEPS + TIMED_STEPS * REPEATS + 4
FP8_RANGE = 64
"""The standard deviation of an FP8 weight before its scale."""


def _deviation(name):
    """Layers write little into the residual stream, so a token's embedding decides its experts in every arm alike."""
    if any(part in name for part in ("o_proj", "down_proj", "w2_")):
        return 0.001
    return 1.0 if "embed_tokens" in name else 0.02


def _normal(name, shape, device):
    """Equal in every arm, whatever prefix the engine's model gives the name."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.rpartition("model.")[2].encode()))
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, _deviation(name), generator=generator)


@torch.no_grad()
def fill(model, config):
    """Returns the weights' bytes."""
    experts, hidden, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
    shapes = {"gate_up_proj": (experts, 2 * inner, hidden), "down_proj": (experts, hidden, inner)}
    device, stored = next(model.parameters()).device, set()
    for store in expert_stores(model):
        weights = (_normal(f"{store.layer}.{projection}", shape, device) for projection, shape in shapes.items())
        packed = pack_experts(*weights, store.spec)
        for (projection, part), tensor in store.parts().items():
            tensor.copy_(named_parts(getattr(packed, projection))[part])
            stored.add(id(tensor))
    for name, parameter in model.named_parameters():
        if id(parameter) in stored:
            continue
        if parameter.dim() <= 1:
            parameter.fill_(1)
        elif "weight_scale" in name:
            parameter.fill_(_deviation(name) / FP8_RANGE)
        elif parameter.dtype == torch.float8_e4m3fn:
            parameter.copy_(_normal(name, parameter.shape, device).mul_(FP8_RANGE / _deviation(name)).clamp_(-448, 448))
        else:
            parameter.copy_(_normal(name, parameter.shape, device))
    for name, buffer in model.named_buffers():
        if name.endswith(("_q_scale", "_k_scale", "_v_scale")):  # of the FP8 cache, which dummy loading left tiny
            buffer.fill_(1)
    return sum(parameter.nbytes for parameter in model.parameters())


class Engine:
    def __init__(self, config, arguments):
        from vllm import LLM

        self._config, self._prompts, self._prefills = config, {}, 0
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            self._llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, **arguments)
        self.weight_bytes, self._device = self._llm.apply_model(
            lambda model: (fill(model, config), next(model.parameters()).device)
        )[0]
        torch.cuda.empty_cache()

    def _requests(self, batch, length):
        """A smaller case's prompts are prefixes of a larger one's, so that it can find them in the prefix cache."""
        for row in range(batch):
            if row not in self._prompts or len(self._prompts[row]) < length:
                seeded = torch.Generator().manual_seed(self._prefills << 16 | row)
                self._prompts[row] = torch.randint(self._config.vocab_size, (length,), generator=seeded).tolist()
        return [{"prompt_token_ids": self._prompts[row][:length]} for row in range(batch)]

    @staticmethod
    def _sampling(tokens):
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        options = {"ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
        return SamplingParams(max_tokens=tokens, logprobs=0, **options)

    def _generate(self, requests):
        return self._llm.generate(requests, self._sampling(1), use_tqdm=False)

    def prefill_seconds(self, batch, context):
        self._llm.reset_prefix_cache()
        self._prompts, self._prefills = {}, self._prefills + 1  # new prompts
        requests = self._requests(batch, context)
        start = time.perf_counter()
        outputs = self._generate(requests)
        seconds = time.perf_counter() - start
        assert not any(output.num_cached_tokens for output in outputs), "a prompt was in the prefix cache"
        return seconds

    def decode_seconds(self, batch, context, around=contextlib.nullcontext):
        """One step of the whole engine: scheduling, the model, sampling and the outputs."""
        self._generate(self._requests(batch, context))  # fills the prefix cache, so that all requests start together
        engine, times = self._llm.llm_engine, []
        for row, request in enumerate(self._requests(batch, context + 1)):
            engine.add_request(f"decode-{row}", request, self._sampling(DECODE_STEPS))
        for _ in range(SETTLING_STEPS):
            engine.step()
        with around():
            for _ in range(REPEATS):
                start = time.perf_counter()
                for _ in range(TIMED_STEPS):
                    engine.step()
                times.append((time.perf_counter() - start) / TIMED_STEPS)
        steps = SETTLING_STEPS + TIMED_STEPS * REPEATS
        while engine.has_unfinished_requests():
            engine.step()
            steps += 1
        assert steps < DECODE_STEPS + SETTLING_STEPS, f"{DECODE_STEPS} tokens took {steps} steps: the batch split"
        return min(times)

    def routing(self):
        """The experts that 64 tokens' embeddings choose in the last layer, and how far the engine strays from them.

        The second figure is the mean error, in nats, of predicting its log-probabilities from the embedding alone.
        It is about 1 for a hidden state that has nothing to do with its token.
        """
        config, requests = self._config, self._requests(64, 64)

        def weight(name, rows):
            return _normal(name, (rows, config.hidden_size), self._device)

        hidden = weight("embed_tokens.weight", config.vocab_size)[[r["prompt_token_ids"][-1] for r in requests]]
        hidden = torch.nn.functional.rms_norm(hidden, hidden.shape[1:])
        router = weight(f"layers.{config.num_hidden_layers - 1}.mlp.gate.weight", config.num_experts)
        experts = (hidden @ router.T).topk(config.num_experts_per_tok).indices.unique()
        predicted = (hidden @ weight("lm_head.weight", config.vocab_size).T).float().log_softmax(-1).cpu()
        samples = [next(iter(output.outputs[0].logprobs[0].items())) for output in self._generate(requests)]
        errors = [abs(row[token].item() - got.logprob) for row, (token, got) in zip(predicted, samples)]
        return {"experts of 64 tokens": len(experts), "drift": sum(errors) / len(errors)}


@contextlib.contextmanager
def _profiled(title, steps):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    total, count = (sum(getattr(kernel, name) for kernel in kernels) / steps for name in ("device_time_total", "count"))
    print(f"\n{title}: {total / 1e3:.2f} ms in {count:.0f} kernels")
    for kernel in kernels[:14]:
        print(f"{kernel.device_time_total / steps:9.0f} us {kernel.count / steps:4.0f} x {kernel.key[:48]}", flush=True)


def _warm_up(engine, options):
    """Compiles the kernels of a whole chunk of prefill at each context, and of sampling at each batch size."""
    for batch, context in dict.fromkeys((min(b, max(1, 16384 // c)), c) for b, c in options.prefill):
        engine.prefill_seconds(batch, context)
    batches = sorted(batch for batch, _ in options.decode)
    for batch in dict.fromkeys(batches[:2]):
        engine.decode_seconds(batch, 64)


def _measure(engine, options):
    for batch, context in dict.fromkeys(
        sorted([*options.decode, *options.prefill], key=lambda case: case[0] * case[1])
    ):
        case = f"{batch} x {context}"
        if (batch, context) in options.prefill:
            repeats = max(1, min(5, 131072 // (batch * context)))
            yield "prefill ms", case, 1e3 * min(engine.prefill_seconds(batch, context) for _ in range(repeats))
        if (batch, context) in options.decode:
            yield "decode ms", case, 1e3 * engine.decode_seconds(batch, context)


def _serve(name, config, arguments, options, parent):
    """Starts when the parent says so, and then waits again before it times anything."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM  # noqa: F401

    parent.recv()
    began, engine = time.monotonic(), Engine(config, arguments)
    _warm_up(engine, options)
    facts = {"weights GiB": engine.weight_bytes / 2**30, **engine.routing(), "start-up s": time.monotonic() - began}
    parent.send(facts)

    parent.recv()
    for figure in _measure(engine, options):
        parent.send(figure)
    # Last, as the profiler slows every later launch.
    for batch, context in options.profile:
        title = f"{name}, a decode step at {batch} x {context}"
        engine.decode_seconds(batch, context, lambda title=title: _profiled(title, TIMED_STEPS * REPEATS))
    for context in options.profile_prefill:
        with _profiled(f"{name}, a prefill of 1 x {context}", 1):
            engine.prefill_seconds(1, context)


def run(*arguments):
    """vLLM's own shutdown takes seconds, and after an error it may never end."""
    try:
        _serve(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
