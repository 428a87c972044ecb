"""One expert layer beside its peers and the floor. Our time is the whole layer, from routing to the combine."""

import argparse
import functools

import gpu_lock
import peers
import torch
from results import FOLDER, save
from timing import ceilings, graph_microseconds, microseconds
from torch.utils.checkpoint import checkpoint

from nvfp4_plugins import ExecutionSpec, experts, pack_experts
from nvfp4_plugins.ops.experts import pack_weight
from nvfp4_plugins.reference import experts as reference
from nvfp4_plugins.reporting.plots import line_plot

SPEC = ExecutionSpec()
TOKENS = (1, 8, 32, 64, 128, 256, 1024, 4096, 16384)
TOP_K = 8
# Experts, hidden size, intermediate size.
SHAPES = {
    "qwen3-30b": (128, 2048, 768),
    "deepseek-v3": (32, 7168, 2048),
    **{f"inner-{inner}": (128, 2048, inner) for inner in (512, 704, 1408, 2048)},
}


def make_weights(count, hidden, inner):
    shapes = (count, 2 * inner, hidden), (count, hidden, inner)
    return [torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02) for shape in shapes]


def make_inputs(tokens, count, hidden, skewed=False):
    """With skew, an expert's popularity falls as 1 / rank."""
    logits = -torch.empty(tokens, count, device="cuda").exponential_().log()
    if skewed:
        logits -= torch.arange(1, count + 1, device="cuda").log()
    weights, index = logits.softmax(-1).topk(TOP_K)
    return torch.randn(tokens, hidden, device="cuda").bfloat16(), index, weights.bfloat16()


def installed(makers, *arguments):
    for name, make in makers.items():
        try:
            yield name, make(*arguments)
        except ImportError as error:
            print(f"{name} is left out: {error}")


def working(layers, inputs):
    """A peer that cannot run must not cost the others' figures."""
    for name, prepare in layers:
        try:
            prepare(*inputs)()
            yield name, prepare
        except Exception as error:
            print(f"{name} is left out: {error!r}")


def sampler(shape, skewed, gpu, tokens, rivals):
    count, hidden, inner = SHAPES[shape]
    weights = make_weights(count, hidden, inner)
    packed, unquantized = pack_experts(*weights, SPEC), pack_experts(*weights, SPEC.unquantized())
    inputs = make_inputs(64, count, hidden, skewed)
    want = reference.forward(*inputs, packed.gate_up_proj, packed.down_proj, SPEC)[0]
    assert (packed(*inputs) == want).float().mean() > 0.99, "the kernels do not follow the reference"

    layers = {
        "ours": lambda *inputs: functools.partial(packed, *inputs),
        "ours BF16": lambda *inputs: functools.partial(unquantized, *inputs),
        **dict(working(installed(rivals, *weights), inputs)),
    }
    print(f"\nSampler, {shape}, {'skewed' if skewed else 'uniform'} routing, microseconds")
    print(*(f"{name:>14}" for name in ("tokens", "active experts", *layers, "floor")))
    rows = []
    for size in tokens:
        # Several routings in one graph, so that no weight is still in L2 when its turn comes.
        cases = [make_inputs(size, count, hidden, skewed) for _ in range(8 if size <= 64 else 2)]
        active = sum(len(index.unique()) for _, index, _ in cases) / len(cases)
        row = {"tokens": size, "active experts": active}
        row |= {name: graph_microseconds([prepare(*case) for case in cases]) for name, prepare in layers.items()}
        work = 6 * size * TOP_K * hidden * inner
        row["floor"] = max(packed.nbytes * active / count / gpu["bytes_per_us"], work / gpu["flops_per_us"])
        print(*(f"{value:14.0f}" for value in row.values()), flush=True)
        rows.append(row)
    return rows


def learner(shape, gpu, rivals):
    count, hidden, inner = SHAPES[shape]
    x, index, p = make_inputs(16384, count, hidden)
    weights = [torch.nn.Parameter(weight) for weight in make_weights(count, hidden, inner)]
    leaves, grad = [x.requires_grad_(), p.requires_grad_(), *weights], torch.randn_like(x)
    layers = {"ours": functools.partial(experts, x, index, p, *weights, SPEC)}
    layers |= installed(rivals, x, index, p, *weights)

    print(f"\nLearner, {shape}, 16,384 tokens")
    result = {}
    for name, forward in layers.items():

        def step(forward=forward):
            return torch.autograd.grad(forward(), leaves, grad)

        recomputed = functools.partial(step, functools.partial(checkpoint, forward, use_reentrant=False))
        times = {"forward": microseconds(forward), "forward and backward": microseconds(step, 200)}
        times["with recomputation"] = microseconds(recomputed, 200)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        result[name] = {**times, "peak MiB": (torch.cuda.max_memory_allocated() - before) / 2**20}
        print(f"{name:>14}", *(f"{key} {value:.0f}" for key, value in result[name].items()), sep="   ", flush=True)

    moved = sum(weight.nbytes for weight in weights) + pack_experts(*weights, SPEC).nbytes
    for name, spec in (("weight quantization", SPEC), ("with 4over6", SPEC.replace(four_over_six=True))):
        time = graph_microseconds([lambda spec=spec: [pack_weight(weight, spec) for weight in weights]])
        result[name] = {"microseconds": time, "share of copy": moved / time / gpu["bytes_per_us"]}
        print(f"{name}: {time:.0f} us, {result[name]['share of copy']:.0%} of the copy bandwidth")
    return result


def measure(shapes, left_out):
    samplers, learners = (
        {name: make for name, make in group.items() if name not in left_out}
        for group in (peers.SAMPLERS, peers.LEARNERS)
    )

    torch.manual_seed(0)
    gpu = ceilings()
    print(f"{gpu['gpu']}: copies {gpu['bytes_per_us'] / 1e6:.2f} TB/s, BF16 {gpu['flops_per_us'] / 1e6:.0f} TFLOP/s")
    results = {**gpu, "sampler": {}, "learner": {}}
    for shape in shapes:
        if shape.startswith("inner"):
            baseline = {name: make for name, make in samplers.items() if name == "vLLM BF16"}
            results["sampler"][shape] = sampler(shape, False, gpu, (8, 64, 256, 4096), baseline)
        else:
            results["sampler"][shape] = sampler(shape, False, gpu, TOKENS, samplers)
            results["sampler"][f"{shape}, skewed"] = sampler(shape, True, gpu, TOKENS, samplers)
            save("expert_layer", results)
            results["learner"][shape] = learner(shape, gpu, learners)
        save("expert_layer", results)
    if rows := results["sampler"].get("qwen3-30b"):
        series = {name: [(row["tokens"], row[name]) for row in rows] for name in list(rows[0])[2:]}
        plot = line_plot(series, "tokens", f"microseconds per layer, {gpu['gpu']}", log_x=True)
        (FOLDER / "expert_layer.svg").write_text(plot)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--also", nargs="+", choices=peers.SLOW_TO_COMPILE, default=[], help="these take minutes")
    arguments = parser.parse_args()
    with gpu_lock.exclusive():
        measure(arguments.shapes, set(peers.SLOW_TO_COMPILE) - set(arguments.also))


if __name__ == "__main__":
    main()
