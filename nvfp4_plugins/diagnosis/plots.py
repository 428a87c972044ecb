from ..reporting.plots import line_plot, tail_plot  # noqa: F401
