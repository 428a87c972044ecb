"""Infers the causes of a gap from a report's measurements. Local faults come first, since they cause later drift."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..spec import ExecutionSpec

Report = dict[str, Any]

_ROUNDING = 0.02
"""The relative L2 distance up to which two BF16 expert kernels are taken to differ only in rounding."""
_TEMPERATURE_GAIN = 0.7
"""A fitted temperature is reported only if it brings the mean gap below this share of its former value."""


class Finding(NamedTuple):
    """One cause of a gap, with the step (`boundary`) and layer at which it first shows, and its remedy."""

    cause: str
    boundary: str
    layer: int | None
    text: str
    remedy: str


def find_causes(report: Report) -> list[Finding]:
    """Lists the findings that a report supports, or a single `clean` finding if learner and sampler agree."""
    batch, weights = list(_batch_dependence(report)), list(_weights(report))
    findings = [*batch, *weights, *_ranks(report)]
    if not findings:
        findings += _arithmetic(report)
    findings += [*_caches(report), *_clear_routes(report), *_temperature(report)]
    findings += _drift(report, explained=findings)
    return findings or [Finding("clean", "none", None, "Learner and sampler agree bit for bit.", "Nothing to change.")]


def _spec(report: Report, side: str) -> ExecutionSpec:
    return ExecutionSpec.from_dict(report[side]["spec"]) if report[side]["spec"] else ExecutionSpec().unquantized()


def _spec_differences(report: Report) -> str:
    learner, sampler = _spec(report, "learner"), _spec(report, "sampler")
    return learner.differences(sampler.replace(alignment=learner.alignment, backward=learner.backward))


def _batch_dependence(report: Report) -> Iterator[Finding]:
    for layer in report["layers"]:
        if sides := {side: effect for side, effect in layer["context_swap"].items() if effect}:
            yield Finding(
                "activation_scale",
                "operands",
                layer["layer"],
                f"In the {' and the '.join(sides)}, a token's expert output moves by {max(sides.values()):.1%} when "
                "other tokens change: activations share a per-tensor scale.",
                "Use activation_scale=row on both sides.",
            )
            return


def _weights(report: Report) -> Iterator[Finding]:
    learner, sampler = _spec(report, "learner"), _spec(report, "sampler")
    compared = [layer for layer in report["layers"] if layer["weights"]]
    broken = [layer for layer in compared if layer["weights"]["differing"]]
    if not broken or (learner.weight_scale, learner.four_over_six) != (sampler.weight_scale, sampler.four_over_six):
        return
    first, differing = broken[0]["layer"], broken[0]["weights"]["differing"]
    counts = {layer["layer"]: len(set().union(*layer["weights"]["differing"].values())) for layer in broken}
    total, in_first = sum(layer["weights"]["experts"] for layer in compared), broken[0]["weights"]["experts"]
    values = [part for part in differing if part.endswith(("codes", "bf16"))]
    part = (values or list(differing))[0]
    expert, holders = differing[part][0], broken[0].get("holders")
    holder = f" on rank {holders[expert]}" if holders else ""
    where = f"{part} of expert {expert}{holder} ({sum(counts.values())} of {total} experts differ)"
    if values and counts[first] > max(1, in_first // 2):
        yield Finding(
            "stale_weights",
            "operands",
            first,
            f"The sampler holds another version of the weights, from {where}.",
            "Give both sides one checkpoint. In training, check that the sync runs after every update.",
        )
    else:
        cause, what = ("weight_bytes", "weight bytes") if values else ("weight_scale", "scales")
        remedy = "Reload or sync the sampler. If it returns, look at what writes to its weights."
        yield Finding(cause, "operands", first, f"The sampler holds wrong {what}: {where}.", remedy)


def _ranks(report: Report) -> Iterator[Finding]:
    # The earliest token decides: ranks that differ late in the model can sample other tokens, and then differ anywhere.
    if layers := [layer for layer in report["layers"] if layer.get("odd_rank")]:
        first = min(layers, key=lambda layer: layer["odd_rank"]["token"])
        odd = first["odd_rank"]
        yield Finding(
            "ranks",
            odd["boundary"],
            first["layer"],
            f"The sampler's rank {odd['rank']} differs from its rank 0 by {odd['distance']:.2%}, where all ranks must "
            "agree: one of the two has other weights or a faulty GPU, or a collective delivered wrong values.",
            "Reload or sync the sampler. If it returns, run `nvfp4 doctor` on each of the two GPUs.",
        )


def _arithmetic(report: Report) -> Iterator[Finding]:
    specs = _spec_differences(report) if any(report[side]["spec"] for side in ("learner", "sampler")) else ""
    for layer in report["layers"]:
        equal, weights = layer["equal_inputs"], layer["weights"]
        if equal["output"] > (0 if equal["fc1"] is not None else _ROUNDING):
            one_side_quantizes = weights is None and bool(specs)
            operands = equal["codes"] or equal["scales"] or one_side_quantizes or (weights and weights["differing"])
            remedy = "Run `nvfp4 doctor` on both machines."
            if report["sampler"].get("ranks", 1) > 1:
                remedy += " If a diagnosis on one rank is clean, the fault lies in the exchange between ranks."
            yield Finding(
                "spec" if specs else "expert_kernel",
                "operands" if operands else "expert outputs",
                layer["layer"],
                f"On equal inputs and routes the experts' outputs differ by {equal['output']:.2%}"
                + (f", as the specs differ (learner against sampler: {specs})." if specs else "."),
                "Give both sides one spec." if specs else remedy,
            )
            return


def _caches(report: Report) -> Iterator[Finding]:
    learner, sampler = (_spec(report, side).kv_cache for side in ("learner", "sampler"))
    if learner != sampler:
        text = f"Attention sees other keys and values: the learner has kv_cache={learner}, and the sampler {sampler}."
        yield Finding("spec", "expert inputs", report["layers"][0]["layer"], text, "Give both sides one spec.")


def _routing(layer: Report, share: float, how: str) -> Finding:
    text = f"On equal inputs the routers send {share:.1%} of the tokens to different experts, {how}."
    return Finding("routing", "routes", layer["layer"], text, "Share the router: use strict alignment.")


def _clear_routes(report: Report) -> Iterator[Finding]:
    for layer in report["layers"]:
        # Allow a small share, because the random perturbations miss an occasional near tie.
        if (share := layer["equal_inputs"]["clear_route_flips"]) > 0.02:
            yield _routing(layer, share, "and not by near ties")
            return


def _temperature(report: Report) -> Iterator[Finding]:
    controls, used = report["controls"], report["learner"]["temperature"]
    fitted, before, after = (
        controls[name] for name in ("fitted_temperature", "mean_gap_fixed_routes", "mean_gap_fitted_temperature")
    )
    if abs(fitted / used - 1) > 0.01 and after < _TEMPERATURE_GAIN * before:
        yield Finding(
            "temperature",
            "log-probabilities",
            None,
            f"The sampler's log-probabilities fit a temperature of {fitted:.2f}, and the learner uses {used:g}: "
            f"the fit takes the mean gap from {before:.3g} to {after:.3g}.",
            "Give both sides one temperature, and have the sampler report log-probabilities after it.",
        )


def _drift(report: Report, explained: list[Finding]) -> Iterator[Finding]:
    """Reports the earliest difference, unless a fault in `explained` lies at or before it."""
    remedy = "Use alignment=strict on both sides, or keep truncated importance sampling on."
    for layer in report["layers"]:
        index, own = layer["layer"], layer["own_routes"]
        if own["input"] and any(finding.boundary == "expert inputs" for finding in explained):
            return
        if own["input"]:
            text = (
                f"The experts' input differs by {own['input']:.2%}, and nothing before it does: the attention kernel, "
                "a norm or another dense operation before this layer's experts differs, or its weights do."
            )
            yield Finding("attention", "expert inputs", index, text, remedy)
            return
        if any(finding.layer is not None and finding.layer <= index for finding in explained):
            return
        if own["route_flips"]:
            yield _routing(layer, own["route_flips"], "and nothing differs before that")
            return
        if own["output"]:
            text = f"Inputs and routes are equal, but the outputs differ by {own['output']:.2%} in rounding."
            yield Finding("expert_rounding", "expert outputs", index, text, remedy)
            return
    if explained or not report["logprob_gap"]["max"]:
        return
    if report["controls"]["mean_gap_own_routes"]:
        text = "No expert layer differs, but the log-probabilities do: look at the LM head and the log-softmax."
        yield Finding("head", "log-probabilities", None, text, remedy)
    else:
        text = (
            "The watched sequences, sampled alone and without CUDA graphs, agree, but others do not: a kernel depends "
            "on the batch, or a fault lies where the watched tokens did not go."
        )
        yield Finding("unlocated", "log-probabilities", None, text, f"Put a differing prompt first. {remedy}")
