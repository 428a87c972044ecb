"""Line plots as SVG, drawn by Matplotlib, which is an extra."""

import importlib.util
import io
import math
from collections.abc import Mapping, Sequence

from ..errors import SettingError

Series = Mapping[str, Sequence[Sequence[float]]]

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#555555", "#56b4e9", "#000000")
# Labels stay plain text, which a browser can search, and the same data gives the same bytes.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "axes.grid": True, "grid.color": "#ddd"}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def require_plots(flag: str) -> None:
    """Raises SettingError if Matplotlib is missing. Commands call this first, so that no work is wasted."""
    if importlib.util.find_spec("matplotlib") is None:
        raise SettingError(f"{flag} needs Matplotlib for its plots: pip install matplotlib")


def line_plot(series: Series, x_label: str, y_label: str, *, log_x: bool, log_y: bool = True) -> str:
    """Plots named series of (x, y) points as SVG. A log y axis omits zeros, and the legend marks an all-zero series."""
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    least = 0 if log_y else -math.inf
    with style.context(["default", _STYLE]):
        figure = Figure((5.6, 3.4))
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        axes.set(xscale="log" if log_x else "linear", yscale="log" if log_y else "linear")
        axes.set_prop_cycle(color=_COLOURS)
        for name, points in series.items():
            shown = [(x, y) for x, y in points if least < y < math.inf]
            label = name if any(y for _, y in points) else f"{name}: 0 throughout"
            axes.plot([x for x, _ in shown], [y for _, y in shown], marker="" if log_x else ".", label=label)
        for axis in (axes.xaxis, axes.yaxis):
            # Matplotlib's own labels for a log axis are math.
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(ticker.NullFormatter())
        if not log_x:
            axes.locator_params("x", integer=True)
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.18), frameon=False)
        figure.savefig(svg := io.StringIO(), format="svg", bbox_inches="tight", metadata=_NO_METADATA)
    return "".join(svg.getvalue().partition("<svg")[1:])  # a page cannot hold the XML prolog


def tail_plot(tails: Series) -> str:
    """Plots the points of `Gaps.tail` on logarithmic axes."""
    return line_plot(tails, "log-probability gap (nats)", "share of tokens with at least this gap", log_x=True)
