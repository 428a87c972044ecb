"""The study's tables and curves."""

from statistics import mean, median, stdev

from arms import ARMS, GROUPS, SCORED_IN

from nvfp4_plugins.reporting.plots import line_plot

BASELINE = "BF16"
SPIKE = 3
"""A gradient norm of this many times the median of the 21 updates around it."""
# Student's t for a two-sided 95% interval, from 2 values on.
_T = 12.71, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262


def interval(values):
    """The mean, and half the width of its 95% interval."""
    if len(values) < 2:
        return mean(values), float("nan")
    return mean(values), _T[min(len(values) - 2, len(_T) - 1)] * stdev(values) / len(values) ** 0.5


def spikes(norms):
    return sum(norm > SPIKE * median(norms[max(0, i - 10) : i + 11]) for i, norm in enumerate(norms))


def _percent(values, sign=""):
    middle, half = interval([100 * value for value in values])
    return f"{middle:{sign}.1f} ± {half:.1f}"


def _row(name, runs, baseline):
    final = {run["seed"]: run["curve"][-1][1] for run in runs}
    paired = [final[run["seed"]] - run["curve"][-1][1] for run in baseline if run["seed"] in final]
    updates = ARMS[name].updates
    first, later = ([x for run in runs for i, x in enumerate(run["clipped"]) if bool(i % updates) == k] for k in (0, 1))
    norms = [run["gradient_norm"] for run in runs]
    return (
        name,
        len(runs),
        f"{100 * mean(run['curve'][0][1] for run in runs):.1f}",
        _percent(final.values()),
        _percent(paired, "+") if paired and name != BASELINE else "",
        _percent([run["greedy"] for run in runs]),
        f"{mean(gap for run in runs for gap in run['gap']):.2g}",
        f"{100 * mean(first):.2f}" + (f", {100 * mean(later):.2f}" if later else ""),
        f"{sum(map(spikes, norms))} of {sum(map(len, norms)):,}",
    )


def _curve(runs):
    return [(points[0][0], 100 * mean(y for _, y in points)) for points in zip(*(run["curve"] for run in runs))]


def _table(title, header, rows):
    table = header, ("---", *["--:"] * (len(header) - 1)), *rows
    return [f"## {title}", "", *(f"| {' | '.join(map(str, cells))} |" for cells in table), ""]


def _crossed(by_arm):
    """Separates what training in 4 bits does to the weights from what running them in 4 bits costs."""
    ours, theirs = ({run["seed"]: run["flawless"] for run in by_arm[name]} for name in ("strict", BASELINE))
    if not (seeds := ours.keys() & theirs.keys()):
        return []
    rows = [
        (name, *(_percent([side[seed][way] for seed in seeds]) for way in SCORED_IN))
        for name, side in ((BASELINE, theirs), ("strict", ours))
    ]
    rows.append(("Difference", *(_percent([ours[s][way] - theirs[s][way] for s in seeds], "+") for way in SCORED_IN)))
    return _table("Flawless solutions, %", ("Trained as", *(f"Run in {way}" for way in SCORED_IN)), rows)


def write_report(rows, folder):
    by_arm = {name: [row for row in rows if row["arm"] == name] for name in ARMS}
    header = "Arm", "Seeds", "Start, %", "End, %", "Against BF16", "Greedy, %", "Gap", "Clipped, %", "Spikes"
    lines = []
    for title, group in GROUPS.items():
        if not (names := [name for name in group if by_arm[name]]):
            continue
        lines += _table(title, header, [_row(name, by_arm[name], by_arm[BASELINE]) for name in names])
        curves = {name: _curve(by_arm[name]) for name in (BASELINE, "strict", *names) if by_arm[name]}
        plot = line_plot(curves, "updates", "held-out accuracy (%), mean of the seeds", log_x=False, log_y=False)
        (folder / f"study-{title.split()[0].lower()}.svg").write_text(plot, encoding="utf-8")
    lines += _crossed(by_arm)
    (folder / "tables.md").write_text("\n".join(lines), encoding="utf-8")
    print(*lines, sep="\n")
