"""The gated delta net in its chunked form, under the names of its twin `reference.delta_net`.

With S as the state at a chunk's start, G as the running sum of the log-decays and F[i, j] = exp(G[i] - G[j]):

    inverse   = (I + strictly lower part of strength * (k @ k.T) * F)^-1
    residuals = strength * (v - exp(G) * (k @ S))
    values    = inverse @ residuals
    out       = exp(G) * (q @ S) + (lower part of (q @ k.T) * F) @ values
    next S    = exp(G[-1]) * S + (k * F[-1]).T @ values

Each row depends only on earlier rows, through matmuls that sum in a fixed order and whose later entries are zero. So a
token gets the same bits wherever its sequence is split, and a decode step just computes one more row. The state is
updated once per chunk. The strength is the delta rule's beta.
"""

from .backward import backward
from .forward import forward

__all__ = ["backward", "forward"]
