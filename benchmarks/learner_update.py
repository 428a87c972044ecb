"""One whole update of a few layers: scoring, backward pass with recompute, and AdamW."""

import argparse
import gc
import sys
import time
import traceback
from importlib.util import find_spec
from statistics import median

import gpu_lock
import linear_attention
import torch
from architectures import DEFAULT, LAYERS, make_config
from qwen3 import randomize
from results import save
from timing import fastest_attention, profiled
from transformers import AutoModelForCausalLM

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.models import strict

ARMS = {"stock": None, "experts": ExecutionSpec(alignment="experts"), "strict": ExecutionSpec(alignment="strict")}
"""In the order in which one model can be converted."""
SHAPES = "8x2048", "2x8192", "1x32768"
OTHER_MODELS = {"arms": ["stock", "strict"], "shapes": ["2x8192"]}
"""The defaults for any `--model` but Qwen3-30B-A3B alone."""
GPU = torch.cuda.is_available()


def _convolve(x, weight, bias, activation, **unused):
    from fla.modules.causal_conv1d import causal_conv1d

    return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT


def _gated_norm(norm, x, gate):
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, gate, norm.weight, None, eps=norm.variance_epsilon)


def use_fused_kernels(net):
    """Gives a stock delta net the convolution and the gated norm of flash-linear-attention, where it has none."""
    if not find_spec("causal_conv1d"):  # which needs compiling
        # transformers 5.9 looks the function up on the layer, and 5.17 in the layer's file.
        net.causal_conv1d_fn = sys.modules[type(net).__module__].causal_conv1d_fn = _convolve
    if type(net.norm).__module__.startswith("transformers"):  # 5.17 fuses it only with a kernel from the hub
        type(net.norm).forward = _gated_norm


@torch.no_grad()
def make_model(name, options):
    """The text model, with the fastest kernels that stock transformers finds here."""
    config = make_config(name, 2 if options.compile_only else options.layers, options.toy).get_text_config()
    if options.compile_only:  # with little memory, as few kernels depend on these
        counts = {"num_experts", "n_routed_experts", "num_local_experts"} & set(config.to_dict())
        config.update({"vocab_size": 256, **dict.fromkeys(counts, 16)})
    # Sinks rule SDPA out, and the FlashAttention that has them comes from the hub.
    attention = {"attn_implementation": "flex_attention"} if GPU and config.model_type == "gpt_oss" else {}
    with torch.device("cuda" if GPU else "cpu"):
        model = randomize(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **attention))
    for path, parameter in model.named_parameters():
        if path.endswith("bias") or type(model.get_submodule(path.rpartition(".")[0])).__name__ == "Qwen3_5MoeRMSNorm":
            parameter.zero_()  # that norm multiplies by 1 + weight
    nets = [module for module in model.modules() if hasattr(module, "A_log")]
    if nets and not (GPU and find_spec("fla")):
        print(f"{name}: stock lacks flash-linear-attention, so its time says little")
    else:
        for net in nets:
            use_fused_kernels(net)
    return model.train()


def update(model, optimizer, ids):
    labels = ids.roll(-1, 1)
    if strict.is_installed(model):
        loss = -strict.score(model, labels, 1.0, input_ids=ids)[0].mean()
    else:
        loss = torch.nn.functional.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), labels.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def milliseconds(*arguments):
    start = time.perf_counter()
    assert update(*arguments).isfinite(), "the loss is not finite"  # which waits for the GPU
    return 1e3 * (time.perf_counter() - start)


def figures(*arguments):
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    taken = median(milliseconds(*arguments) for _ in range(3))
    return {"ms": taken, "peak GiB": torch.cuda.max_memory_allocated() / 2**30}


def measure(name, options):
    """Returns whether every figure was taken."""
    torch.manual_seed(0)
    model, results, complete = make_model(name, options), {shape: {} for shape in options.shapes}, True
    model.gradient_checkpointing_enable({"use_reentrant": False})
    parameters = [model.lm_head.weight] if options.compile_only else model.parameters()
    optimizer = torch.optim.AdamW(parameters, 1e-6, fused=True)
    for arm in (arm for arm in ARMS if arm in options.arms):
        if ARMS[arm]:
            convert(model, ARMS[arm])
        for shape, row in results.items():
            ids = torch.randint(model.config.vocab_size, tuple(map(int, shape.split("x"))), device=model.device)
            try:
                milliseconds(model, optimizer, ids)
            except Exception:  # the other arms may still work
                traceback.print_exc()
                model.zero_grad()
                complete = False
                continue
            if not options.compile_only:
                own = row[arm] = figures(model, optimizer, ids)
                speed = f"{row['stock']['ms'] / own['ms']:.2f}x" if "stock" in row else ""
                print(f"{name} {arm:>8} {shape:>8} {own['ms']:8.1f} ms {own['peak GiB']:6.1f} GiB  {speed}", flush=True)
                save("learner_update" if name == DEFAULT else f"learner_update_{name}", results)
            if options.profile:
                with profiled(f"{name}, {arm} at {shape}"):
                    update(model, optimizer, ids)
    return complete


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", choices=LAYERS, default=[DEFAULT], help=f"others change the defaults to {OTHER_MODELS}")
    add("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    add("--shapes", nargs="+", default=SHAPES, metavar="SEQUENCESxLENGTH")
    add("--layers", type=int, default=8)
    add("--profile", action="store_true", help="also prints each update's kernels, which can slow later figures")
    add("--compile-only", action="store_true", help="fills the compilers' caches beside other work, and times nothing")
    add("--toy", action="store_true", help="tiny widths, to rehearse on a CPU")
    if parser.parse_args().model != [DEFAULT]:
        parser.set_defaults(**OTHER_MODELS)
    return parser.parse_args()


def main():
    options, missing = parse_arguments(), []
    linear_attention.expose(keep_tuning=not options.compile_only)
    with gpu_lock.shared() if options.compile_only else gpu_lock.exclusive(), fastest_attention():
        for name in options.model:
            missing += [] if measure(name, options) else [name]
            gc.collect()
            torch.cuda.empty_cache()  # before the next model, or the next holder of the lock, needs the memory
    sys.exit(f"these models lack figures: {', '.join(missing)}" if missing else 0)


if __name__ == "__main__":
    main()
