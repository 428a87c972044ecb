"""What is kept of one expert layer on a few tokens, and how two such records differ."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..format import QuantizedTensor, named_parts, weight_parts
from ..models.layout import PROJECTIONS
from ..ops.checksum import checksum
from ..ops.experts import PackedExperts
from ..ops.quantize import quantize
from ..reference import experts as reference

Digests = dict[tuple[str, str], Tensor]
"""A checksum per expert, by projection and part."""


@dataclasses.dataclass
class Calls:
    """An expert layer's inputs and output, a row per token, on the CPU."""

    hidden: Tensor
    index: Tensor
    weights: Tensor
    output: Tensor

    @classmethod
    def of(cls, *tensors: Tensor) -> "Calls":
        return cls(*(tensor.detach().to("cpu", copy=True) for tensor in tensors))

    @classmethod
    def joined(cls, parts: list["Calls"]) -> "Calls":
        return cls(*(torch.cat(tensors) for tensors in zip(*(vars(part).values() for part in parts))))

    def last(self, rows: int) -> "Calls":
        return Calls.of(*(tensor[-rows:] for tensor in vars(self).values()))

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        return self.hidden.to(device), self.index.long().to(device), self.weights.bfloat16().to(device)


@dataclasses.dataclass
class Inside:
    """What our kernels compute within the layer. A host's own kernels do not show it."""

    operands: list[QuantizedTensor]
    fc1: Tensor
    fc2: Tensor
    context_effect: float
    """How far the earlier half of the tokens' output moves when the later half is swapped for others."""


def device_of(packed: PackedExperts) -> torch.device:
    return weight_parts(packed.down_proj)[0].device


def look_inside(packed: PackedExperts, calls: Calls) -> Inside:
    spec, (hidden, index, weights) = packed.spec, calls.inputs(device_of(packed))
    output, fc1, fc2 = packed.trace(hidden, index, weights)
    operands = []
    if spec.activation_scale != "none":
        routes = reference.route(index, len(weight_parts(packed.down_proj)[0]))
        p = torch.cat([weights[tokens, slots, None] for _, _, tokens, slots in routes]).float()
        for x in (hidden, reference.fc2_input(fc1[: len(p)].float(), p, spec, packed.extras.clamp)):
            operands.append(
                QuantizedTensor(*(part.cpu() for part in quantize(x, spec.activation_scale, spec.four_over_six)))
            )

    half = (len(hidden) + 1) // 2
    # Three times larger, so that a scale shared with the earlier half changes by no power of two.
    swapped = torch.cat([hidden[:half], 3 * hidden[half:].flip(0)])
    effect = distance(packed(swapped, index, weights)[:half], output[:half])
    return Inside(operands, fc1.cpu(), fc2.cpu(), effect)


def digests(packed: PackedExperts) -> Digests:
    return {
        (projection, part): torch.stack([checksum(matrix) for matrix in tensor]).cpu()
        for projection in PROJECTIONS
        for part, tensor in named_parts(getattr(packed, projection)).items()
    }


def distance(ours: Tensor, theirs: Tensor) -> float:
    """Relative L2. NaN counts as infinitely far."""
    ours, theirs = ours.double().cpu(), theirs.double().cpu()
    return 0.0 if torch.equal(ours, theirs) else ((ours - theirs).norm() / theirs.norm()).nan_to_num(torch.inf).item()


def flipped(ours: Tensor, theirs: Tensor) -> Tensor:
    """Which tokens go to different sets of experts."""
    return (ours.sort(-1).values.cpu() != theirs.sort(-1).values.cpu()).any(-1)


def compare_insides(ours: Inside | None, theirs: Inside | None) -> dict[str, float | None]:
    result: dict[str, float | None] = dict.fromkeys(("codes", "scales", "fc1", "fc2"))
    if ours is None or theirs is None:
        return result
    result |= {"fc1": distance(ours.fc1, theirs.fc1), "fc2": distance(ours.fc2, theirs.fc2)}
    if ours.operands and theirs.operands:
        pairs = list(zip(ours.operands, theirs.operands))
        codes = torch.cat([(a.codes ^ b.codes).flatten() for a, b in pairs])
        scales = torch.cat([(a.block_scales.float() - b.block_scales.float()).flatten() for a, b in pairs])
        result["codes"] = (torch.cat([codes & 15, codes >> 4]) != 0).double().mean().item()
        result["scales"] = (scales != 0).double().mean().item()
    return result


def compare_digests(ours: Digests, theirs: Digests | None) -> dict[str, Any] | None:
    """The experts whose bytes differ, by projection and part. None if the two sides store different things."""
    if theirs is None or ours.keys() != theirs.keys():
        return None
    differing = {".".join(key): torch.nonzero(ours[key] != theirs[key]).flatten().tolist() for key in ours}
    return {"experts": len(next(iter(ours.values()))), "differing": {key: ids for key, ids in differing.items() if ids}}
