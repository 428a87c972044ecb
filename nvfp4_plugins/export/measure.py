"""Calibrates static activation scales on half of the prompts, and measures the ModelOpt form on the other half."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import SettingError
from ..format import BLOCK, QuantizedTensor
from ..models.layout import PROJECTIONS
from ..models.loading import load_tokenizer
from ..ops.experts import PackedExperts
from ..ops.quantize import quantize
from ..prompts.files import load_prompts
from ..reference import experts as reference
from ..reporting.statistics import Gaps
from ..sync.store import ExpertStore
from . import streamed
from .weights import Weights

Ranges = dict[tuple[int, str], float]
"""The largest unclipped input, by layer and projection. All experts share it, as few tokens reach a rare one."""
_HEADROOM = 2
"""Leaves room for inputs larger than the prompts'. A power of two changes no code unless a block scale is subnormal."""
_SMALLEST_RANGE = 2.0**-24
_LOGIT_ROWS = 128


def input_scale(largest: float) -> Tensor:
    """Returns ModelOpt's `input_scale`, an FP32 scalar, for activations whose magnitude is at most `largest`."""
    return quantize_statically(torch.zeros(1, BLOCK), largest).outer_scale[0]


def quantize_statically(x: Tensor, largest: float) -> QuantizedTensor:
    """Quantizes x [rows, K] with the fixed outer scale of a row whose amax is `largest`. Larger values saturate."""
    padded = torch.nn.functional.pad(x.clamp(-largest, largest), (0, BLOCK), value=largest)
    codes, block_scales, outer_scale = quantize(padded)
    return QuantizedTensor(codes[:, : -BLOCK // 2], block_scales[:, :-1], outer_scale)


def _own_positions(prompts: list[list[int]], tokens: int) -> list[list[int]]:
    """Lists the positions to measure in each prompt cut to `tokens`: the last, and those outside the chat template.

    The template is taken to be the prefix and suffix that all prompts share. A policy never samples those tokens, and
    its predictions there can be erratic.
    """

    def shared(step: int) -> int:
        columns = zip(*(prompt[::step] for prompt in prompts))
        return next((index for index, column in enumerate(columns) if len(set(column)) > 1), 0)

    start, end = shared(1), shared(-1)
    lengths = [*map(len, prompts)]
    return [sorted({*range(start, min(length - end, tokens)), min(length, tokens) - 1}) for length in lengths]


class Measurement:
    """Compares a ModelOpt export with the trained policy. Call `run_trained` first, and then `run_stock`.

    Both passes use transformers' own dense layers, so only the experts' format differs.
    """

    def __init__(self, weights: Weights, path: Path | None, sequences: int, tokens: int) -> None:
        config, tokenizer = weights.source.config.get_text_config(), load_tokenizer(str(weights.source.folder))
        whole = load_prompts(path, tokenizer, config.vocab_size, sequences, seed=0)
        prompts = [prompt[:tokens] for prompt in whole]
        self._weights, self._static = weights, weights.spec.activation_scale != "none"
        self._calibration, measured = (prompts[::2], slice(1, None, 2)) if self._static else ([], slice(None))
        self._measured, self._positions = prompts[measured], _own_positions(whole, tokens)[measured]
        if not self._measured:
            raise SettingError(f"prompts file {path}: give at least 2 prompts, to calibrate and to measure")
        self._source = "file" if path else "built in" if tokenizer else "random tokens"
        self._ranges: Ranges = {}
        self._clipped: list[Tensor] = []

    def _trained_experts(self, layer: int, device: torch.device) -> PackedExperts:
        experts, hidden, inner = self._weights.layers[layer][1].down_proj.shape
        with device:
            store = ExpertStore(torch.nn.Module(), layer, experts, hidden, inner, self._weights.spec_of(layer))
        for projection in PROJECTIONS:
            for expert, matrix in enumerate(self._weights.masters(layer, projection)):
                store.load(expert, projection, matrix)
        return store.packed()

    def run_trained(self) -> Ranges:
        """Runs the trained policy on all prompts, and returns the activation ranges of the calibration half."""
        sequences = self._calibration + self._measured

        def experts(layer: int, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
            packed, split = self._trained_experts(layer, hidden.device), len(hidden) // len(sequences)
            if not (split := split * len(self._calibration) * packed.spec.quantized):
                return packed(hidden, index, weights)
            output, gate_up, _ = packed.trace(hidden[:split], index[:split], weights[:split])
            routed = index[:split] >= 0
            inputs = hidden[:split][routed.any(1)], reference.swiglu(gate_up[: int(routed.sum())])
            for projection, x in zip(PROJECTIONS, inputs):
                if not (largest := x.abs().max()).isfinite():
                    raise SettingError(f"the inputs of {projection} in layer {layer} overflow: the policy has diverged")
                self._ranges[layer, projection] = max(_HEADROOM * largest.item(), _SMALLEST_RANGE)
            return torch.cat([output, packed(hidden[split:], index[split:], weights[split:])])

        states, _ = streamed.forward(self._weights, sequences, experts, "calibrating")
        self._trained = self._own(states[len(self._calibration) :])
        return self._ranges

    def _own(self, states: list[Tensor]) -> Tensor:
        return torch.cat([rows[positions] for rows, positions in zip(states, self._positions)])

    def _stock_linear(self, x: Tensor, matrix: QuantizedTensor, largest: float | None) -> Tensor:
        matrix = QuantizedTensor(*(part.to(x.device) for part in matrix))
        if largest is None:
            return reference.linear(x, matrix).bfloat16()
        self._clipped.append((x.abs().amax(1) > largest).cpu())
        return reference.linear(quantize_statically(x, largest), matrix).bfloat16()

    def run_stock(self, read: Callable[[int], dict[str, list[QuantizedTensor]]]) -> dict[str, Any]:
        """Runs the exported matrices that `read` returns for each layer, and summarizes the log-probability change."""

        def experts(layer: int, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
            if not self._weights.spec_of(layer).quantized:
                return self._trained_experts(layer, hidden.device)(hidden, index, weights)
            out, matrices = torch.zeros_like(hidden, dtype=torch.float32), read(layer)
            gate_up, down = (matrices[projection] for projection in PROJECTIONS)
            first, second = (self._ranges.get((layer, projection)) for projection in PROJECTIONS)
            for expert, _, tokens, slots in reference.route(index, len(down)):
                inner = reference.swiglu(self._stock_linear(hidden[tokens], gate_up[expert], first))
                y = self._stock_linear(inner, down[expert], second)
                out.index_add_(0, tokens, y.float() * weights[tokens, slots, None].float())
            return out.bfloat16()

        states, logprobs = streamed.forward(self._weights, self._measured, experts, "measuring")
        owners = np.repeat(np.arange(len(states)), [*map(len, self._positions)])
        changes, divergences = _compare(self._trained, self._own(states), logprobs)
        return {
            **Gaps(changes, owners, len(states), seed=0).summary(),
            "kl": float(divergences.mean()),
            "tokens": len(owners),
            "prompts": len(states),
            "source": self._source,
            "calibration_tokens": sum(map(len, self._calibration)),
            "clipped_fraction": torch.cat(self._clipped).float().mean().item() if self._clipped else 0.0,
        }


@torch.no_grad()
def _compare(trained: Tensor, stock: Tensor, logprobs: Callable[[Tensor], Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """Returns, per position, the log-probability change of a token drawn from the trained policy, and the KL."""
    generator, changes, divergences = torch.Generator(trained.device).manual_seed(0), [], []
    for pair in zip(trained.split(_LOGIT_ROWS), stock.split(_LOGIT_ROWS)):
        before, after = map(logprobs, pair)
        if before.isnan().any():
            raise SettingError("the trained policy's log-probabilities hold a NaN: it has diverged")
        changes.append((after - before).gather(1, before.exp().multinomial(1, generator=generator))[:, 0])
        divergences.append((before.exp() * (before - after)).sum(1))
    return torch.cat(changes).cpu().numpy(), torch.cat(divergences).cpu().numpy()
