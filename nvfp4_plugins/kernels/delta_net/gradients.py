"""The part of the delta net's backward pass that is independent across chunks, written as batched torch matmuls."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...operands import DELTA_CHUNK
from .forward import Heads, Launches


def tile_gradients(
    run: Launches, heads: Heads, rows: Sequence[Tensor], states: Tensor, d_states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v as BF16 [tokens, 3, heads, size], and those of the log-decays and strengths.

    The last two are FP32 [tokens, heads]. `rows` holds the `values` of the package's formulas, the outputs' gradient
    and the residuals' gradient, each [tokens, heads, size]. `states` holds each tile's starting state and `d_states`
    the gradient of its end state, both [tiles, heads, size, size].
    """
    batch, (key_heads, count, size), tokens = run.batch, run.shape, len(run.x)
    owners, row = batch.OWNERS.long(), torch.arange(DELTA_CHUNK, device=states.device)
    lengths = batch.COUNTS[owners]
    chunk = (
        (lengths + DELTA_CHUNK - 1) // DELTA_CHUNK
        + torch.arange(len(owners), device=row.device)
        - batch.TILE_ENDS[owners]
    )
    at = chunk[:, None] * DELTA_CHUNK + row
    live, token = at < lengths[:, None], (batch.STARTS[owners + 1] - lengths)[:, None] + at

    def tiled(x: Tensor) -> Tensor:
        """Rearranges [tokens, heads, n] into [tiles, heads, chunk, n], padded with zeros."""
        return x[token.clamp(max=tokens - 1)].masked_fill_(~live[..., None, None], 0).transpose(1, 2).contiguous()

    def flat(x: Tensor) -> Tensor:
        out = x.new_zeros(tokens + 1, count, x.shape[3])
        out[token.masked_fill(~live, tokens)] = x.transpose(1, 2)
        return out[:tokens]

    def dots(x: Tensor, y: Tensor) -> Tensor:
        return (x * y).sum(-1, keepdim=True, dtype=torch.float32)

    q, k, v = (tiled(part) for part in heads[0].view(tokens, -1, size).split([key_heads, key_heads, count], 1))
    q, k = (part.repeat_interleave(count // key_heads, 1) for part in (q, k))
    values, d_out, d_residuals = map(tiled, rows)
    decay, strength = tiled(heads[1][..., None]).clamp(min=-64).cumsum(2), tiled(heads[2][..., None])
    last, fade = decay[:, :, -1:], (decay - decay.mT).exp().tril()
    by_out, by_residuals = d_out @ states.mT * decay.exp(), d_residuals @ states.mT * -decay.exp()
    by_state = values @ d_states.mT * (last - decay).exp()
    d_scores, d_weights = d_out @ values.mT * fade, d_residuals @ values.mT * -fade.tril(-1)
    of_keys, of_reads, of_writes = d_weights * (k @ k.mT), dots(by_residuals, k), dots(by_state, k)
    d_strength = dots(d_residuals, v) + of_reads + of_keys.sum(-1, keepdim=True)
    pairs = (d_scores * (q @ k.mT)).tril(-1) + strength * of_keys
    d_running = dots(by_out, q) + strength * of_reads + (pairs.sum(3) - pairs.sum(2))[..., None]
    # A token's decay scales what it and later tokens read, what earlier tokens wrote, and the state as a whole.
    whole = last.exp() * dots(states, d_states).sum(2, keepdim=True)
    d_decay = d_running.flip(2).cumsum(2).flip(2) + of_writes.cumsum(2) - of_writes + whole

    d_scores, d_weights = d_scores.bfloat16(), (strength * d_weights).bfloat16()
    d_k = by_state + strength * by_residuals + d_scores.mT @ q + (d_weights + d_weights.mT) @ k
    d_heads = [flat(part.bfloat16()) for part in (by_out + d_scores @ k, d_k, strength * d_residuals)]
    return torch.stack(d_heads, 1), flat(d_decay)[..., 0], flat(d_strength)[..., 0]
