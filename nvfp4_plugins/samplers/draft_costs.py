"""A model of a decode step's time, which decides what is worth drafting.

It is fitted to steps without drafts: Qwen3-30B-A3B's shape under `default`, on one H200.
Only ratios of these times matter.
"""

import bisect
from typing import NamedTuple

_ROWS = 1, 2, 4, 8, 16, 32, 64, 128, 256
_ROWS_MS = 2.97, 3.39, 3.98, 5.27, 6.49, 7.93, 8.73, 9.31, 10.91
"""The measured steps, less their attention. The first rows cost the most, as each reads experts that no other does."""
_KEY_MS = 23.4e-6
"""From the steps at 8 x 1,024 and 8 x 32,768."""


class Costs(NamedTuple):
    """What a way of scheduling drafts adds to the GPU's time."""

    waiting_ms: float
    """The time in each step for which the GPU waits for the CPU."""
    request_ms: float
    """The same for each request of the step."""
    verification_ms: float
    """What a step costs more if it has any draft."""
    keys_read: float
    """What a drafted row's attention costs, as a share of its request's. The row finds most of its keys in L2."""

    def step_ms(self, requests: int, rows: int, keys: float) -> float:
        """Returns the milliseconds of a step whose `rows` read that many `keys` in all, without `verification_ms`."""
        after = min(max(bisect.bisect_left(_ROWS, rows), 1), len(_ROWS) - 1)
        slope = (_ROWS_MS[after] - _ROWS_MS[after - 1]) / (_ROWS[after] - _ROWS[after - 1])
        cpu = self.waiting_ms + self.request_ms * requests
        return _ROWS_MS[after] + slope * (rows - _ROWS[after]) + _KEY_MS * keys + cpu


SYNCHRONOUS = Costs(1.0, 0.09, 1.0, 0.2)
"""The engine prepares each step after the one before it has ended."""
ASYNCHRONOUS = Costs(0.35, 0.015, 0.0, 0.2)
"""The engine prepares a step ahead, with rows for drafts that it verifies even if they stay empty."""
