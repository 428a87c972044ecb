"""Line plots as SVG, with no library and no script."""

import itertools
import math
from collections.abc import Mapping, Sequence
from html import escape

Series = Mapping[str, Sequence[Sequence[float]]]

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#555555", "#56b4e9", "#000000")
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 540, 64, 510, 14, 274


class _Axis:
    def __init__(self, values: Sequence[float], log: bool, start: float, end: float) -> None:
        self._log, self._start, self._end = log, start, end
        if log:
            high = math.ceil(math.log10(max(values)))
            low = max(min(math.floor(math.log10(min(values))), high - 1), high - 6)
            self.ticks = [10.0**power for power in range(low, high + 1)]
        else:
            top = math.ceil(max(values) or 1)
            step = next(s for power in itertools.count() for m in (1, 2, 5) if top <= 10 * (s := m * 10**power))
            first = max(0, min(math.floor(min(values)), top - 1)) // step * step
            self.ticks = [float(tick) for tick in range(first, top + step, step)]

    def __call__(self, value: float) -> float:
        low, high, at = (math.log10(x) if self._log else x for x in (self.ticks[0], self.ticks[-1], value))
        return round(self._start + max(0, at - low) / (high - low) * (self._end - self._start), 1)


def line_plot(series: Series, x_label: str, y_label: str, *, log_x: bool, log_y: bool = True) -> str:
    """Plots named series of (x, y) points as SVG. A log y axis omits zeros, and the legend marks an all-zero series."""
    least = 0 if log_y else -math.inf
    shown = {name: [(x, y) for x, y in points if least < y < math.inf] for name, points in series.items()}
    xs, ys = ([point[axis] for points in shown.values() for point in points] or [1.0] for axis in (0, 1))
    x, y = _Axis(xs, log_x, _LEFT, _RIGHT), _Axis(ys, log_y, _BOTTOM, _TOP)
    height = _BOTTOM + 52 + 18 * len(shown)
    parts = [f'<rect width="{_WIDTH}" height="{height}" fill="white"/>']
    for tick in x.ticks:
        parts.append(f'<path d="M{x(tick)} {_TOP}V{_BOTTOM}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(tick)}" y="{_BOTTOM + 16}" text-anchor="middle">{tick:g}</text>')
    for tick in y.ticks:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 36}" text-anchor="middle">{escape(x_label)}</text>')
    turned = f'transform="translate(14 {(_TOP + _BOTTOM) / 2}) rotate(-90)"'
    parts.append(f'<text {turned} text-anchor="middle">{escape(y_label)}</text>')
    for number, (name, points) in enumerate(shown.items()):
        colour, row = _COLOURS[number % len(_COLOURS)], _BOTTOM + 56 + 18 * number
        style = f'fill="none" stroke="{colour}" stroke-width="2"'
        places = [(x(a), y(b)) for a, b in points]
        parts.append(f'<polyline points="{" ".join(f"{a},{b}" for a, b in places)}" {style}/>')
        parts += [] if log_x else [f'<circle cx="{a}" cy="{b}" r="2.5" fill="{colour}"/>' for a, b in places]
        parts.append(f'<path d="M{_LEFT} {row}h22" {style}/>')
        parts.append(f'<text x="{_LEFT + 28}" y="{row + 4}">{escape(name)}{"" if points else ": 0 throughout"}</text>')
    frame = (
        f'viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" height="{height}" font-family="sans-serif" font-size="12"'
    )
    title = f"<title>{escape(y_label)}</title>"
    return f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {frame}>{title}{"".join(parts)}</svg>'


def tail_plot(tails: Series) -> str:
    """Plots the points of `Gaps.tail` on logarithmic axes."""
    return line_plot(tails, "log-probability gap (nats)", "share of tokens with at least this gap", log_x=True)
