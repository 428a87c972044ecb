"""One delta net of Qwen3.5-35B-A3B with its convolution, in microseconds: ours beside flash-linear-attention."""

import argparse
import functools
import sys
import traceback

import gpu_lock
import linear_attention
import torch
from results import save
from timing import graph_microseconds, microseconds

from nvfp4_plugins.operands import DELTA_CHUNK, DeltaCache, DeltaWeights, delta_page_size
from nvfp4_plugins.ops.delta_net import delta_net
from nvfp4_plugins.sequences import Sequences

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TAPS, LAYERS = 4, 4
"""In decoding each of the layers has a cache of its own, so that L2 holds none."""
IN_KERNEL = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


def randn(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def sequences(sizes, counts):
    starts = ints([0, *sizes]).cumsum(0, dtype=torch.int32)
    return Sequences(starts, ints(counts), starts[:-1], max(sizes))


def leaves(*tensors):
    return [x.detach().contiguous().requires_grad_() for x in tensors]


class Layer:
    def __init__(self, key_heads, heads, size):
        self.heads, self.size, self.widths = heads, size, [n * size for n in (key_heads, key_heads, heads)]
        rates = torch.linspace(-6, 1, heads, device=DEVICE).bfloat16()
        self.weights = DeltaWeights(randn(sum(self.widths), TAPS) / 2, rates, randn(heads))

    def inputs(self, tokens):
        return randn(tokens, sum(self.widths)), randn(tokens, self.heads), randn(tokens, self.heads)


class Ours(Layer):
    def train(self, inputs, count):
        """The forward pass over `count` equal sequences, and what gets a gradient."""
        own, lengths = leaves(*inputs, *self.weights), [len(inputs[0]) // count] * count
        batch = sequences(lengths, lengths)
        return lambda: delta_net(*own[:3], DeltaWeights(*own[3:]), self.size, batch), own

    def decode(self, inputs):
        """The sequences are spread over the places in a chunk, as only a chunk's last token writes the state."""
        count, page = len(inputs[0]), delta_page_size(self.heads, self.size, sum(self.widths), TAPS)
        cache = DeltaCache(inputs[0].new_empty(count, page), ints(range(count)))
        lengths = [DELTA_CHUNK + row * DELTA_CHUNK // count % DELTA_CHUNK for row in range(count)]
        delta_net(*self.inputs(sum(lengths)), self.weights, self.size, sequences(lengths, lengths), cache)
        batch = sequences([1] * count, [length + 1 for length in lengths])
        return functools.partial(delta_net, *inputs, self.weights, self.size, batch, cache)


class Fla(Layer):
    """As in its own layer, queries, keys and values each have a tensor and a convolution of their own."""

    def _parts(self, inputs, count):
        x, a, b = (part.unflatten(0, (count, -1)) for part in inputs)
        taps, *gate = self.weights
        return leaves(*x.split(self.widths, 2), *taps.split(self.widths), a, b, *gate)

    def _rule(self, rule, convolved, own, **state):
        q, k, v = (y.unflatten(2, (-1, self.size)) for y, _ in convolved)
        return rule(q, k, v, g=own[6], beta=own[7], A_log=own[8], dt_bias=own[9], **IN_KERNEL, **state)[0].flatten(0, 1)

    def train(self, inputs, count):
        from fla.modules.causal_conv1d import causal_conv1d
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        own = self._parts(inputs, count)

        def forward():
            convolved = [causal_conv1d(x, taps, activation="silu") for x, taps in zip(own[:3], own[3:6])]
            return self._rule(chunk_gated_delta_rule, convolved, own)

        return forward, own

    def decode(self, inputs):
        from fla.modules.causal_conv1d import causal_conv1d_update as update
        from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule as rule

        own = self._parts(inputs, count := len(inputs[0]))
        recent = [randn(count, width, TAPS) for width in self.widths]
        state = randn(count, self.heads, self.size, self.size).float()

        def step():
            convolved = [update(x, last, None, taps, activation="silu") for x, taps, last in zip(own, own[3:6], recent)]
            # This is the engines' layout of the state, in which a program's share is contiguous.
            return self._rule(rule, convolved, own, initial_state=state, output_final_state=True, state_v_first=True)

        return step


ARMS = {"ours": Ours, "flash-linear-attention": Fla}


def cases(layer, options, time_call, time_graph):
    """Yields each figure's name and the call that measures it."""

    def train(inputs, count, backward):
        forward, own = layer.train(inputs, count)
        grad = torch.randn_like(forward())
        return time_call((lambda: torch.autograd.grad(forward(), own, grad)) if backward else forward)

    @torch.no_grad()
    def decode(count):
        return time_graph([layer.decode(layer.inputs(count)) for _ in range(LAYERS)])

    for count, length in options.shapes:
        for name, backward in (("forward", False), ("forward and backward", True)):
            yield f"{name}, {count} x {length}", functools.partial(train, layer.inputs(count * length), count, backward)
    for count in options.batches:
        yield f"decode, {count}", functools.partial(decode, count)


def run_once(calls):
    for call in calls:
        call()


def measure(options):
    """Returns whether every figure was taken. The arms get equal weights, and must give nearly equal outputs."""
    results, outputs, complete = {}, [], True
    timers = microseconds, graph_microseconds
    if options.compile_only or options.toy:
        timers = lambda call: run_once([call]), run_once
    for arm in options.arms:
        torch.manual_seed(0)
        layer = ARMS[arm](*((1, 2, 16) if options.toy else (16, 32, 128)))
        count, length = options.shapes[0]
        outputs.append(layer.train(layer.inputs(count * length), count)[0]().detach().float())
        for name, run in cases(layer, options, *timers):
            try:
                time = run()
            except Exception:  # the other figures may still work
                traceback.print_exc()
                complete = False
                continue
            if time is not None:
                row = results.setdefault(name, {})
                row[arm] = time
                print(f"{name:>32} {arm:>24} {time:9.1f}  {time / row.get('ours', time):.2f}x ours", flush=True)
                save("delta_net", results)
    difference = ((outputs[0] - outputs[-1]).norm() / outputs[0].norm()).item()
    print(f"the outputs differ by {difference:.4f} of their norm")
    return complete and difference < 0.02


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add, shape = parser.add_argument, lambda text: tuple(map(int, text.split("x")))
    add("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    add("--shapes", nargs="+", type=shape, default=[(2, 8192), (8, 2048)], metavar="SEQUENCESxLENGTH")
    add("--batches", nargs="*", type=int, default=[8, 64, 256], help="of decoding")
    add("--compile-only", action="store_true", help="fills the compilers' caches beside other work, and times nothing")
    add("--toy", action="store_true", help="tiny widths and no timing, to rehearse on a CPU")
    options = parser.parse_args()
    linear_attention.expose(keep_tuning=not options.compile_only)
    with gpu_lock.shared() if options.compile_only else gpu_lock.exclusive():
        sys.exit(0 if measure(options) else "some figures are missing, or the arms disagree")


if __name__ == "__main__":
    main()
