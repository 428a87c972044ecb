"""Chooses between the FP4 and the 16-bit tensor cores. A GPU uses the FP4 ones only after they pass a self-check."""

import functools

import torch
from torch import Tensor

from .. import log
from ..errors import SettingError
from ..reference import experts as reference
from ..reference import quantize as reference_quantize
from ..spec import ExecutionSpec
from . import launch
from .native_gemm import native_gemm
from .quantize import native_operand
from .routing import route

TARGETS = (100, 103, 120)
_EXPERTS, _ROWS, _TOKENS = 2, 160, 150
_WIDTHS = (256, 176)
"""With the batches of `find_fault`, these values of K cover every tile shape and the padding."""


def is_native(spec: ExecutionSpec, device: torch.device) -> bool:
    """Returns whether the experts run on the FP4 tensor cores. The first call that may use them runs the self-check.

    Raises SettingError if the self-check leaves the CUDA context unusable.
    """
    return spec.may_run_natively and _choose(device)


def _capability(device: torch.device) -> int:
    """Returns the GPU's compute capability as one number, such as 90 for sm_90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def _choose(device: torch.device) -> bool:
    """Returns whether this GPU can use the FP4 kernel, and logs the choice once."""
    capability = _capability(device)
    if capability not in TARGETS:
        reason: str | None = "as the FP4 kernels are for " + ", ".join(f"sm_{target}" for target in TARGETS)
    elif reason := _try_gpu(device):
        reason = f"as the FP4 kernel FAILED its self-check: {reason}"
    path = f"16-bit tensor cores, {reason}" if reason else "FP4 tensor cores, which passed their self-check"
    report = log.warn if reason and capability in TARGETS else log.say
    report(f"sm_{capability} multiplies the experts on {path}", stderr=True)
    return not reason


def _try_gpu(device: torch.device) -> str | None:
    """Runs `find_fault`, and reports an exception as a fault as long as the CUDA context still works."""
    try:
        return find_fault(device)
    except Exception as error:  # Triton and the driver fail in many ways
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError:
        raise SettingError(f"the FP4 kernel broke the GPU's context ({fault}): set tensor_cores=16bit") from None
    return fault


def _inputs(width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns heavy-tailed activations and weights, and expert ids. It leaves torch's global generator untouched."""
    draw = {"generator": torch.Generator("cpu").manual_seed(width), "device": "cpu", "dtype": torch.float32}
    x, weight = (
        (torch.randn(shape, **draw) * torch.randn(shape, **draw).exp()).bfloat16()  # type: ignore[call-overload]
        for shape in ((_TOKENS, width), (_EXPERTS, _ROWS, width))
    )
    # This outlier is multiplied by zeros, so the first token's result depends on subnormal block scales.
    x[0, 0], weight[..., :16] = 1e6, 0
    return x, weight, torch.rand(_TOKENS, _EXPERTS, **draw).argsort(1)  # type: ignore[call-overload]


def find_fault(device: torch.device) -> str | None:
    """Compares the FP4 kernel with the reference, and with itself across batches. Returns what is wrong, or None."""
    for width in _WIDTHS:
        x, weight, index = _inputs(width)
        packed, operand = reference_quantize.pack(weight, "row", False), reference_quantize.quantize(x, "row", False)
        want = torch.stack([reference.linear(operand, packed.expert(e, width)) for e in range(_EXPERTS)], 1)
        on_gpu = type(packed)(*(part.to(device) for part in packed))
        results = []
        for first, by_token in ((0, True), (0, False), (_TOKENS - 40, False), (_TOKENS - 1, True)):
            routes = route(index[first:].to(device), _EXPERTS, launch.native_gemm)
            rows = x[first:].to(device)
            codes = native_operand(rows if by_token else rows[routes.tokens], gated=False, four_over_six=False)
            results.append(native_gemm(codes, routes, on_gpu, by_token=by_token)[routes.rows].cpu())
        # Allow one BF16 step of the output, plus a share of the median output for sums that cancel.
        allowed = (want.abs() + want.abs().median(-1, keepdim=True).values / 16) / 128
        if not ((results[0] - want).abs() <= allowed).all():
            return "its output differs from the reference's"
        if not all(torch.equal(got, results[0][-len(got) :]) for got in results[1:]):
            return "a token depends on its batch"
    return None
