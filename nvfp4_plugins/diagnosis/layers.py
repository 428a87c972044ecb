"""Records what one expert layer computes on a few tokens, and compares the learner's record with the sampler's."""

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
from ..selfcheck.compare import distance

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
        """Copies the four tensors to the CPU."""
        return cls(*(tensor.detach().to("cpu", copy=True) for tensor in tensors))

    @classmethod
    def joined(cls, parts: list["Calls"]) -> "Calls":
        """Concatenates the records' rows."""
        return cls(*(torch.cat(tensors) for tensors in zip(*(vars(part).values() for part in parts))))

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the arguments of an expert layer on `device`: hidden [T, H], ids [T, K] and weights [T, K]."""
        return self.hidden.to(device), self.index.long().to(device), self.weights.bfloat16().to(device)


@dataclasses.dataclass
class Inside:
    """The intermediate results of our expert kernels. An engine's stock kernels do not expose theirs."""

    operands: list[QuantizedTensor]
    fc1: Tensor
    fc2: Tensor
    context_effect: float
    """The relative change in the output of the first half of the tokens when the second half is replaced."""


def device_of(packed: PackedExperts) -> torch.device:
    """Returns the device of the experts' weights, whether they are packed or BF16."""
    return weight_parts(packed.down_proj)[0].device


def look_inside(packed: PackedExperts, calls: Calls) -> Inside:
    """Reruns the layer on the recorded inputs to get its quantized activations, FC1, FC2 and batch dependence."""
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
    # Multiply by 3: a shared scale that changed by a power of two would leave the first half's rounding as it was.
    swapped = torch.cat([hidden[:half], 3 * hidden[half:].flip(0)])
    effect = distance(packed(swapped, index, weights)[:half], output[:half])
    return Inside(operands, fc1.cpu(), fc2.cpu(), effect)


def digests(packed: PackedExperts) -> Digests:
    """Computes a checksum of each expert's stored tensors, by projection and part."""
    return {
        (projection, part): torch.stack([checksum(matrix) for matrix in tensor]).cpu()
        for projection in PROJECTIONS
        for part, tensor in named_parts(getattr(packed, projection)).items()
    }


def compare_insides(ours: Inside | None, theirs: Inside | None) -> dict[str, float | None]:
    """Returns the shares of codes and scales that differ, and FC1's and FC2's distances. Unobserved ones are None."""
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
