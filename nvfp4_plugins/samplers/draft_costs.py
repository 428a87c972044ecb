"""A model of a decode step's time, which decides what is worth drafting.

It is fitted to the steps without drafts in docs/performance.md: Qwen3-30B-A3B's shape under `default`, on one H200.
Only ratios of these times matter.
"""

import bisect

_ROWS = 1, 8, 32, 64, 128, 256
_ROWS_MS = 3.07, 5.29, 7.99, 8.94, 9.58, 11.37
"""The measured steps, less their attention. The first rows cost the most, as each reads experts that no other does."""
_KEY_MS = 23.4e-6
"""From the steps at 8 x 1,024 and 8 x 32,768. A drafted row is taken to read its keys anew."""
_WORKER_MS, _SCHEDULER_MS = 3.0, 4.7 / 128
"""CPU time for a step and for each of its requests. An engine that drafts does not overlap it with the GPU's."""
VERIFICATION_MS = 0.5
"""What a step costs more if it has any draft. This one is assumed."""


def step_ms(requests: int, rows: int, keys: int) -> float:
    """Returns the milliseconds of a step whose `rows` read that many `keys` in all, without `VERIFICATION_MS`."""
    after = min(max(bisect.bisect_left(_ROWS, rows), 1), len(_ROWS) - 1)
    slope = (_ROWS_MS[after] - _ROWS_MS[after - 1]) / (_ROWS[after] - _ROWS[after - 1])
    return _ROWS_MS[after] + slope * (rows - _ROWS[after]) + _KEY_MS * keys + _WORKER_MS + _SCHEDULER_MS * requests
