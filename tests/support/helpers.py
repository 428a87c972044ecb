"""Inputs and comparisons that several suites share."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nvfp4_plugins import pack_experts, quantize
from nvfp4_plugins.reference import experts as reference

ROOT = Path(__file__).parents[2]
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")

VECTORS = Path(os.environ.get("NVFP4_VECTORS", ROOT.parent / "shared" / "vectors"))
vector_files = pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem) for path in sorted(VECTORS.glob("*.safetensors"))]
    or [pytest.param(None, marks=pytest.mark.skip(reason="NVFP4_VECTORS names no folder of outside vectors"))],
)


def bits(x):
    return x.detach().contiguous().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.element_size()])


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a).cpu(), bits(b).cpu())


def share_equal(a, b):
    return (a == b).double().mean().item()


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def randn(*shape, spread=0.0, device=DEVICE):
    """BF16 noise. With a spread it is heavy-tailed."""
    return (torch.randn(shape, device=device) * (spread * torch.randn(shape, device=device)).exp()).bfloat16()


def layer_weights(experts, hidden, inner, device=DEVICE):
    """Up is ten times gate and each expert has its own size, so that a misplaced outer scale shows."""
    size = torch.logspace(-0.5, 0.5, experts, device=device).view(-1, 1, 1)
    gate_up = randn(experts, 2 * inner, hidden, device=device) * size / hidden**0.5
    gate_up[:, inner:] *= 10
    return gate_up.bfloat16(), (randn(experts, hidden, inner, device=device) * size / inner**0.5).bfloat16()


def routed(tokens, hidden, experts, top_k, device=DEVICE):
    weights, index = torch.randn(tokens, experts, device=device).softmax(-1).topk(top_k)
    return randn(tokens, hidden, spread=0.5, device=device), index, weights.bfloat16()


def check_vectors(path, device):
    data = load_file(path)
    for domain in ("row", "tensor"):
        for four_over_six, name in ((False, f"flashinfer.{domain}"), (True, f"te.{domain}.4o6_mse_256")):
            got = quantize(data["input"].to(device), domain, four_over_six)
            codes, want = got.codes.cpu(), data[f"{name}.codes"]
            if four_over_six:  # TE's reference drops the sign of an input of -0.0
                zero = (data["input"] == 0).to(torch.uint8)
                codes = codes & ~(zero[:, 0::2] * 0x08 | zero[:, 1::2] * 0x80)
            assert torch.equal(codes, want), name
            assert torch.equal(bits(got.block_scales).cpu(), data[f"{name}.scales"]), name
            outer = data[f"decode.{domain}.{256 if four_over_six else 448}"]
            assert same_bits(got.outer_scale, outer.expand(len(codes))), name


def design_gradients(grad, hidden, index, weights, gate_up_proj, down_proj, spec):
    """The backward pass as docs/arithmetic.md defines it, in FP64 and through torch's autograd."""

    def operand(x, domain):
        if spec.backward == "dequantized" and domain != "none":
            x = quantize(x, domain, spec.four_over_six).dequantize(torch.bfloat16)
        return x.detach().double()

    def through(value, path):
        """Has the value of the first and the gradient of the second."""
        return value.double() + (path - path.detach())

    packed = pack_experts(gate_up_proj, down_proj, spec)
    _, fc1, fc2 = reference.forward(hidden, index, weights, packed.gate_up_proj, packed.down_proj, spec)
    leaves = [t.detach().double().requires_grad_() for t in (hidden, weights, gate_up_proj, down_proj)]
    x = through(operand(hidden, spec.activation_scale), leaves[0])
    w1 = through(operand(gate_up_proj, spec.weight_scale), leaves[2]).unbind()
    w2 = through(operand(down_proj, spec.weight_scale), leaves[3]).unbind()
    loss = 0
    for expert, rows, tokens, slots in reference.route(index, len(down_proj)):
        gate, up = through(fc1[rows], x[tokens] @ w1[expert].T).chunk(2, -1)
        h = through(operand(reference.swiglu(fc1[rows]), spec.activation_scale), torch.nn.functional.silu(gate) * up)
        y = through(fc2[rows], h @ w2[expert].T)
        loss = loss + (grad[tokens] * y * leaves[1][tokens, slots, None]).sum()
    return torch.autograd.grad(loss, leaves)


def dirty_allocator(value=float("nan")):
    """Fresh memory is zero and recycled memory is not: fills what the next allocations will get."""
    junk = [torch.full((1 << size,), value, device=DEVICE) for size in range(6, 24 if GPU else 16) for _ in range(4)]
    del junk
