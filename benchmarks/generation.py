"""vLLM's generation with all 48 layers. Each arm gets a process of its own."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from qwen3 import make_config, randomize
from results import save

from nvfp4_plugins import ExecutionSpec, pack_experts, record
from nvfp4_plugins.format import named_parts
from nvfp4_plugins.samplers.weights import expert_stores
from nvfp4_plugins.sync.store import StoredExperts

ARMS = {
    "default": ExecutionSpec(alignment="strict"),
    "stock BF16": None,
    "minite, experts": ExecutionSpec.preset("minite", alignment="experts"),
    "minite, strict": ExecutionSpec.preset("minite", alignment="strict"),
}
CASES = (64, 1024), (128, 1024), (32, 8192)  # batch, context
NEW_TOKENS = 128
# vLLM's own models are compiled, with what an offline machine has: Triton's attention, and Inductor's norms.
OWN_MODEL = {
    "attention_backend": "TRITON_ATTN",
    "kernel_config": {
        "moe_backend": "triton",
        "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
    },
    "compilation_config": {
        "custom_ops": ["none"],
        "cudagraph_capture_sizes": [batch for batch, _ in CASES],
        "pass_config": dict.fromkeys(["fuse_norm_quant", "fuse_act_quant", "fuse_allreduce_rms"], False),
    },
}


def fill(model):
    randomize(model)
    stores = [store for store in expert_stores(model) if store.spec.quantized]
    if stores:
        weights = (torch.randn(shape, device="cuda") * 0.02 for shape in ((128, 1536, 2048), (128, 2048, 768)))
        packed = pack_experts(*weights, stores[0].spec)
        for (projection, part), tensor in (item for store in stores for item in store.parts().items()):
            tensor.data.copy_(named_parts(getattr(packed, projection))[part])
    return sum(parameter.nbytes for parameter in model.parameters())


def count_active_experts(model, counts):
    """Hooks run in prefill alone, so they look at 64 tokens that lie far apart."""

    def hook(module, inputs, output):
        if len(index := inputs[1]) >= 8192 and len(counts) < 48:
            counts.append(len(index[:: len(index) // 64][:64].unique()))

    for module in model.modules():
        if isinstance(module, StoredExperts):
            module.register_forward_hook(hook)


def measure(spec, layers):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    folder, config = tempfile.TemporaryDirectory(), make_config(layers)
    config.save_pretrained(folder.name)
    cache = max(batch * (context + NEW_TOKENS + 128) for batch, context in CASES) * layers * 2048
    llm = LLM(
        folder.name,
        load_format="dummy",
        skip_tokenizer_init=True,
        logprobs_mode="processed_logprobs",
        max_model_len=8192 + NEW_TOKENS,
        max_num_seqs=128,
        kv_cache_memory_bytes=cache,
        gpu_memory_utilization=0.5,
        **({"quantization": record.METHOD, "hf_overrides": {record.KEY: record.make_record(spec)}} if spec else {}),
        **({} if spec and spec.alignment == "strict" else OWN_MODEL),
    )
    result, active = {"weights GiB": llm.apply_model(fill)[0] / 2**30}, []
    llm.apply_model(lambda model: count_active_experts(model, active))

    def seconds(prompts, tokens):
        settings = SamplingParams(max_tokens=tokens, logprobs=0, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
        return time.perf_counter() - start

    for batch, context in CASES:
        prompts = torch.randint(config.vocab_size, (batch, context + 1)).tolist()
        seconds([prompt[::-1] for prompt in prompts[: 18432 // context]], 2)  # compiles the prefill's kernels
        prefill = seconds(prompts, 1)
        # Now the prompts are in the prefix cache, so what follows is decoding alone.
        seconds(prompts, 4)
        decode = min(seconds(prompts, NEW_TOKENS) for _ in range(2))
        rates = {"prefill": batch * context / prefill, "decode": batch * NEW_TOKENS / decode}
        result[f"{batch} x {context}"] = {name: round(rate) for name, rate in rates.items()}
    return result | ({"active experts of 64 tokens": sum(active) / len(active)} if active else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--layers", type=int, default=48)
    arguments, results = parser.parse_args(), {}
    for name in arguments.arms:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, ARMS[name], arguments.layers).result()
        print(f"{name}, tokens per second: {results[name]}", flush=True)
        save("generation", results)


if __name__ == "__main__":
    main()
