"""One arm of `generation.py`: a vLLM engine with random weights, in a process of its own."""

import contextlib
import os
import tempfile
import time
import traceback
import zlib

import early_compile
import generation_cache
import torch
from architectures import expert_shape
from rollout import PROMPTS, SAMPLES, SEQUENCES
from timing import profiled

from nvfp4_plugins import pack_experts, record
from nvfp4_plugins.format import named_parts
from nvfp4_plugins.operands import DELTA_CHUNK
from nvfp4_plugins.samplers.weights import expert_stores

SETTLING_STEPS, TIMED_STEPS, REPEATS = 6, 24, 2
STRETCHES, STRETCH_STEPS = 24, 16
FP8_RANGE = 64
"""The standard deviation of an FP8 weight before its scale."""


def _deviation(name):
    """Layers write little into the residual stream, so a token's embedding decides its experts in every arm alike."""
    if any(part in name for part in ("o_proj", "out_proj", "down_proj", "w2_")):
        return 0.001
    return 1.0 if "embed_tokens" in name else 0.02


def _normal(name, shape, device):
    """Equal in every arm, whatever prefix the engine's model gives the name."""
    name = name.replace("embedding.weight", "embed_tokens.weight")  # vLLM's gpt-oss
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.rpartition("model.")[2].encode()))
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, _deviation(name), generator=generator)


@torch.no_grad()
def fill(model, config):
    """Returns the weights' bytes, as if no layers shared any."""
    experts, hidden, inner = expert_shape(config)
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
        owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
        if "weight_scale" in name:
            parameter.fill_(_deviation(name) / FP8_RANGE)
        elif name.endswith("bias") or owner == "GemmaRMSNorm":  # which multiplies by 1 + weight
            parameter.zero_()
        elif parameter.dim() <= 1:
            parameter.fill_(1)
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

        self._config, self._random = config.get_text_config(), torch.Generator().manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            self._llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, **arguments)
        self.weight_bytes, self._device = self._llm.apply_model(
            lambda model: (fill(model, config), next(model.parameters()).device)
        )[0]
        self._engine, self._scheduler = self._llm.llm_engine, self._llm.llm_engine.engine_core.engine_core.scheduler
        self._pool = self._scheduler.kv_cache_manager.block_pool
        cache = self._scheduler.kv_cache_config
        self._block_bytes = sum(tensor.size for tensor in cache.kv_cache_tensors) / len(self._pool.blocks)
        self.cache_facts = generation_cache.facts(cache)
        self.must_prefill = len(cache.kv_cache_groups) > 1
        """Whether it has states or windows, for which copies of other blocks cannot stand in."""
        torch.cuda.empty_cache()

    def _requests(self, batch, length):
        """New ones each time, so that no two share a block of the cache."""
        prompts = torch.randint(self._config.vocab_size, (batch, length), generator=self._random)
        return [{"prompt_token_ids": prompt} for prompt in prompts.tolist()]

    @staticmethod
    def _sampling(tokens):
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        options = {"ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
        return SamplingParams(max_tokens=tokens, logprobs=0, flat_logprobs=True, **options)

    def _generate(self, requests):
        return self._llm.generate(requests, self._sampling(1), use_tqdm=False)

    def _add(self, request, tokens):
        """Returns the scheduler's record of it."""
        name = self._engine.add_request(str(next(self._llm.request_counter)), request, self._sampling(tokens))
        return self._scheduler.requests[name]

    def _finish(self):
        outputs = []
        while self._engine.has_unfinished_requests():
            outputs += self._engine.step()
        return outputs

    def abort(self):
        self._engine.abort_request(list(self._scheduler.requests), internal=True)

    def fill_cache(self, prompt):
        """Every block gets a copy of real keys and values, so that decoding needs no prefill before it."""
        self._llm.reset_prefix_cache()
        self._generate(self._requests(PROMPTS, prompt))
        real = torch.tensor([block.block_id for block in self._pool.blocks if block.block_hash is not None])
        sources = real[torch.arange(len(self._pool.blocks)) % len(real)].to(self._device)
        for cache in self._llm.collective_rpc(lambda worker: worker.model_runner.kv_caches)[0]:
            assert len(cache) == len(sources), f"a cache of {cache.shape} does not begin with its blocks"
            with torch.inference_mode():
                cache.copy_(cache[sources])
        torch.cuda.empty_cache()

    def prefill_seconds(self, batch, context):
        requests = self._requests(batch, context)
        start = time.perf_counter()
        outputs = self._generate(requests)
        seconds = time.perf_counter() - start
        assert not any(output.num_cached_tokens for output in outputs), "a prompt was in the prefix cache"
        return seconds

    def decode_seconds(self, batch, context, steps=TIMED_STEPS, repeats=REPEATS, around=contextlib.nullcontext):
        """One step of the whole engine: scheduling, the model, sampling and the outputs."""
        times, running = [], self._start_decoding(batch, context)
        before = [request.num_output_tokens for request in running]
        with around():
            for _ in range(repeats):
                start = time.perf_counter()
                for _ in range(steps):
                    self._engine.step()
                times.append((time.perf_counter() - start) / steps)
        sampled = {request.num_output_tokens - earlier for request, earlier in zip(running, before)}
        assert len(sampled) == 1 and min(sampled) >= steps * repeats - 2, f"the batch split: {sampled} new tokens"
        held = self._scheduler.kv_cache_manager.get_block_ids
        blocks = {block for request in running for block in held(request.request_id)[0]}
        assert self.must_prefill or len(blocks) * self._scheduler.block_size >= batch * context, "blocks are shared"
        for request in running:
            request.max_tokens = 1  # so that it ends with its next token
        self._finish()
        return min(times)

    def _start_decoding(self, batch, context):
        running = [self._add(request, generation_cache.ROOM - 1) for request in self._requests(batch, context + 1)]
        if self.must_prefill:
            while not all(request.num_output_tokens for request in running):
                self._engine.step()
        else:
            for request in running:
                # As after a transfer from another engine, the scheduler gives it blocks and takes them for filled.
                request.num_computed_tokens = context
        for _ in range(SETTLING_STEPS):
            self._engine.step()
        return running

    def cache_tokens(self, memory):
        """How many fit into that many bytes beside the weights, if no sequence took a state or a window."""
        return int((memory - self.weight_bytes) / self.cache_facts["cache bytes a token"])

    @contextlib.contextmanager
    def within(self, memory):
        """Withholds the cache beyond that memory. A cache that is smaller still holds the rollout at its peak."""
        assert self.cache_tokens(memory) > 0, "the weights alone take more than --memory"
        spare = self._pool.get_num_free_blocks() - int((memory - self.weight_bytes) / self._block_bytes)
        withheld = self._pool.get_new_blocks(max(0, spare))
        try:
            yield
        finally:
            self._pool.free_blocks(withheld)

    def rollout_seconds(self, prompt, lengths):
        """Each sample is a request of its own, as in verl. Also returns the number of preemptions."""
        prompts, start = self._requests(PROMPTS, prompt), time.perf_counter()
        running = [self._add(prompts[row // SAMPLES], length) for row, length in enumerate(lengths)]
        outputs = self._finish()
        seconds = time.perf_counter() - start
        assert sorted(len(output.outputs[0].logprobs) for output in outputs) == sorted(lengths)
        return seconds, sum(request.num_preemptions for request in running)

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
        name = "router" if config.model_type == "gpt_oss" else "gate"
        router = weight(f"layers.{config.num_hidden_layers - 1}.mlp.{name}.weight", expert_shape(config)[0])
        experts = (hidden @ router.T).topk(config.num_experts_per_tok).indices.unique()
        predicted = (hidden @ weight("lm_head.weight", config.vocab_size).T).float().log_softmax(-1).cpu()
        samples = [next(iter(output.outputs[0].logprobs[0].items())) for output in self._generate(requests)]
        errors = [abs(row[token].item() - got.logprob) for row, (token, got) in zip(predicted, samples)]
        return {"experts of 64 tokens": len(experts), "drift": sum(errors) / len(errors)}


def _warm_up(engine, options, figures):
    """Compiles the kernels of a whole chunk of prefill at each context, and of sampling at each batch size."""
    prefills = [case for kind, case in figures if kind == "prefill ms"]
    for batch, context in dict.fromkeys((min(b, max(1, 16384 // c)), c) for b, c in prefills):
        engine.prefill_seconds(batch, context)
    if any(kind == "rollout s" for kind, _ in figures):
        engine.rollout_seconds(options.rollout.prompt, range(1, SEQUENCES + 1))
    if not engine.must_prefill:
        engine.fill_cache(options.rollout.prompt)
    elif decodes := [case for kind, case in figures if kind == "decode ms"]:
        engine.decode_seconds(*min(decodes), steps=1)


def _time_rollout(name, engine, rollout, case):
    if case == "sampled":
        stretches = rollout.stretches(STRETCHES)
        decode = sum(steps * engine.decode_seconds(*shape, STRETCH_STEPS, 1) for steps, *shape in stretches)
        return engine.prefill_seconds(PROMPTS, rollout.prompt) + decode
    seconds, preemptions = engine.rollout_seconds(rollout.prompt, rollout.lengths())
    print(f"{name}: the rollout had {preemptions} preemptions", flush=True)
    return seconds


def _measure(name, engine, options, kind, case):
    if kind == "rollout s":
        with engine.within(options.memory * 2**30):
            return _time_rollout(name, engine, options.rollout, case)
    batch, context = case
    if kind == "decode ms":
        # Our delta net writes its state once in each chunk, so the time is that of whole chunks.
        return 1e3 * engine.decode_seconds(batch, context, DELTA_CHUNK if engine.must_prefill else TIMED_STEPS)
    if kind == "prefill ms":
        repeats = max(2, min(5, 65536 // (batch * context)))
        return 1e3 * min(engine.prefill_seconds(batch, context) for _ in range(repeats))
    title = f"{name}, {kind} at {batch} x {context}"
    if kind == "profiled decode ms":
        return 1e3 * engine.decode_seconds(batch, context, around=lambda: profiled(title, TIMED_STEPS * REPEATS))
    with profiled(title):
        return 1e3 * engine.prefill_seconds(batch, context)


def _serve(name, config, arguments, options, figures, cases, parent):
    """Waits for the parent before it uses the GPU, before it takes much memory, and before each figure."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM  # noqa: F401

    def wait():
        parent.send("waiting")
        parent.recv()

    if arguments.get("quantization") == record.METHOD and not options.share_experts:
        early_compile.wait_before_loading(wait)
    else:
        batches = arguments.get("compilation_config", {}).get("cudagraph_capture_sizes", ())
        early_compile.wait_after_compiling(wait, batches, options.share_experts)
    generation_cache.fit_to(cases)
    parent.recv()
    engine = Engine(config, arguments)
    facts = {"weights GiB": engine.weight_bytes / 2**30, **engine.cache_facts, **engine.routing()}
    _warm_up(engine, options, figures)
    parent.send({**facts, "cache tokens in that memory": engine.cache_tokens(options.memory * 2**30)})
    while figure := parent.recv():
        try:
            parent.send(_measure(name, engine, options, *figure))
        except Exception as error:  # the other figures may still work
            traceback.print_exc()
            engine.abort()
            parent.send(repr(error))


def run(*arguments):
    """vLLM's own shutdown takes seconds, and after an error it may never end."""
    try:
        _serve(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
