"""Formats a report as text, as JSON, and as tables that the terminal and the HTML page share."""

import json
import math
import textwrap
from typing import Any

from ..reporting.tables import Table, text_table
from ..spec import ExecutionSpec
from .verdict import Report

_STATISTICS = {"mean": "mean", "p99": "p99", "p99.9": "p99.9", "max": "max", "outside_clip_fraction": "outside clip"}
_LAYER_COLUMNS = {
    "own_routes": {"input": "input", "route_flips": "routes"},
    "fixed_routes": {"codes": "codes", "scales": "scales", "fc1": "FC1", "fc2": "FC2", "output": "output"},
    "equal_inputs": {"route_flips": "routes", "codes": "codes", "fc1": "FC1", "fc2": "FC2", "output": "output"},
}


def _percent(value: float | None) -> str:
    return "-" if value is None else "0" if value == 0 else f"{100 * value:.{2 if abs(value) < 0.01 else 3}g}%"


def _side(side: Report) -> str:
    if side["spec"] is None:
        return "stock BF16"
    spec = ExecutionSpec.from_dict(side["spec"])
    return f"{spec.describe()} (spec {spec.fingerprint})"


def headline(report: Report) -> list[str]:
    """Returns the lines that say what was compared: the model, both sides, the alignment and the sample size."""
    split = f" on {ranks} ranks" if (ranks := report["sampler"].get("ranks", 1)) > 1 else ""
    return [
        f"Model: {report['model']}",
        f"Learner: transformers, {_side(report['learner'])}",
        f"Sampler: {report['sampler']['engine']}{split}, {_side(report['sampler'])}",
        f"Alignment: {report['alignment']}, on the {report['platform']['kernel path']} path",
        f"Compared: {report['tokens']:,} tokens in {report['sequences']} sequences from {report['prompts']} prompts",
    ]


def verdict(report: Report) -> list[tuple[str, str, str]]:
    """Returns (location, description, remedy) for each finding."""
    lines = []
    for finding in report["findings"]:
        layer = "" if finding["layer"] is None else f" of layer {finding['layer']}"
        where = "Clean." if finding["cause"] == "clean" else f"At the {finding['boundary']}{layer}:"
        lines.append((where, finding["text"], finding["remedy"]))
    return lines


def tables(report: Report) -> list[Table]:
    """Builds the report's three tables: the gap's statistics, the expert layers and the controls."""
    noise, controls = report["update_noise"], report["controls"]
    runs = {
        "learner against sampler": report["logprob_gap"],
        "BF16 control": report["bf16_control"],
        "difference from it": report["difference_from_control"],
        f"step of {noise['step_size']:g}": noise.get("learner"),
        f"step of {noise['step_size']:g} in BF16": noise["bf16"],
    }
    gaps = [["", *_STATISTICS.values()]]
    gaps += [[name, *(_estimate(run, key) for key in _STATISTICS)] for name, run in runs.items() if run]

    layers = [["layer", "weights"]]
    for group, columns in _LAYER_COLUMNS.items():
        layers[0] += [f"{group.partition('_')[0]}\n{title}" for title in columns.values()]
    for layer in report["layers"]:
        weights = layer["weights"] and str(len(set().union(*layer["weights"]["differing"].values())))
        cells = (_percent(layer[group][key]) for group, columns in _LAYER_COLUMNS.items() for key in columns)
        layers.append([str(layer["layer"]), weights or "-", *cells])

    low, high = report["clip_range"]
    return [
        Table(
            "Log-probability gap",
            f"In nats, with 95% intervals from {report['bootstrap_draws']:,} bootstrap draws of the prompts. The clip "
            f"range is [{low}, {high}]. The steps show how far one update moves the learner's own values.",
            gaps,
        ),
        Table(
            "Expert layers",
            "Weights counts the experts whose bytes differ. Routes, codes and scales are shares that differ, the rest "
            "relative L2 distances. Own: each side runs freely. Fixed: the learner takes the sampler's routes. "
            "Equal: both layers get the sampler's inputs, so what shows there is local. A dash cannot be observed.",
            layers,
        ),
        Table(
            "Controls",
            f"On the {controls['tokens']} watched tokens.",
            [
                ["control", "result"],
                ["mean gap with each side's own routes", f"{controls['mean_gap_own_routes']:.3g}"],
                ["mean gap with routing held fixed", f"{controls['mean_gap_fixed_routes']:.3g}"],
                ["temperature that fits the sampler", f"{controls['fitted_temperature']:.2f}"],
                ["learner's change under the context swap", _percent(controls["context_swap"])],
            ],
        ),
    ]


def _estimate(run: Report, key: str) -> str:
    show = _percent if key == "outside_clip_fraction" else "{:.3g}".format
    low, high = run["intervals"][key]
    return show(run[key]) if low == high else f"{show(run[key])}\n[{show(low)}, {show(high)}]"


def as_text(report: Report) -> str:
    """Formats a diagnosis as the command prints it: the headline, the tables and the verdict."""
    lines = headline(report)
    for table in tables(report):
        lines += text_table(table)
    lines += ["", "Verdict"]
    for finding in verdict(report):
        lines += textwrap.wrap(" ".join(finding), 110, initial_indent="  - ", subsequent_indent="    ")
    return "\n".join(lines)


def as_json(report: Report) -> str:
    """Serializes a report. JSON has no NaN or infinity, so those become null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(finite, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(report), indent=1) + "\n"
