"""Checks which releases are installed and whether they are compatible, from their metadata alone."""

from collections.abc import Iterator
from importlib.metadata import requires
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from ... import versions
from ...learners.openrlhf import patch_points as openrlhf_patch_points
from ...learners.verl import patch_points as verl_patch_points
from ...patching import installed_release
from ...samplers.sglang import patch_points as sglang_patch_points
from ...samplers.vllm import patch_points as vllm_patch_points
from ...versions import SEE_COMMANDS, comparable_release
from .result import Result

PATCH_POINTS = {
    "verl": verl_patch_points,
    "openrlhf": openrlhf_patch_points,
    "vllm": vllm_patch_points,
    "sglang": sglang_patch_points,
}
_FIRST_UNTESTED = {versions.TORCH: "2.16", versions.TRITON: "4", versions.TRANSFORMERS: "5.28"}


class Conflict(NamedTuple):
    """Two packages whose declared pins allow a pair that does not work."""

    first: str
    second: str
    effect: str
    remedy: str


CONFLICTS = (
    Conflict("sglang<=0.5.12", "transformers>=5.13", "SGLang cannot be imported", "transformers==5.9.0"),
    Conflict("transformers<5.13", "kernels>=0.15", "transformers cannot import its models", "kernels<0.13"),
    Conflict("verl<=0.9.1", "megatron-core>=0.20", "verl cannot import its Megatron engine", "megatron-core==0.19.2"),
)


def libraries() -> Iterator[Result]:
    """Compares the installed torch, Triton, transformers and safetensors with the supported versions."""
    for minimum, untested in _FIRST_UNTESTED.items():
        package, found = minimum.package, comparable_release(minimum.package)
        if found is None:
            yield Result("absent", package, SEE_COMMANDS)
        elif problem := minimum.problem():
            yield Result("FAILED", package, problem)
        elif found >= Version(untested):
            yield Result("note", package, f"{found} is untested: we test releases before {untested}")
        else:
            yield Result("ok", package, str(installed_release(package)))
    has_trainer = installed_release("verl") or installed_release("openrlhf")
    if has_trainer and (problem := versions.TRANSFORMERS_FOR_TRAINING.problem()):
        yield Result("FAILED", "transformers for training", problem)
    if problem := versions.SAFETENSORS.problem():
        yield Result("note", "safetensors", f"`nvfp4 export` will not run, as {problem}")


def frameworks() -> Iterator[Result]:
    """Reports for each trainer and engine whether it is installed, and whether its release is a tested one."""
    for package, patch_points in PATCH_POINTS.items():
        found, listed = installed_release(package), ", ".join(patch_points.RELEASES)
        if found is None:
            yield Result("absent", package, f"we test {listed}, and docs/install.md has the command")
        elif found in patch_points.RELEASES:
            yield Result("ok", package, found)
        else:
            yield Result(
                "note", package, f"{found} is untested (we test {listed}): it runs if it has every patch point"
            )


def pins() -> Iterator[Result]:
    """Reports violated version pins as notes, since verl cannot be installed with SGLang or Megatron-Bridge
    otherwise.
    """
    for package in filter(installed_release, (*PATCH_POINTS, "megatron-bridge")):
        declared = map(Requirement, requires(package) or ())
        broken = [
            f"{pin.name}{pin.specifier} (found {found})"
            for pin in declared
            if (pin.marker is None or pin.marker.evaluate({"extra": ""}))
            and (found := installed_release(pin.name))
            and not pin.specifier.contains(found, prereleases=True)
        ]
        if broken:
            yield Result("note", f"{package} pins", f"it declares {', '.join(broken)}")
        else:
            yield Result("ok", f"{package} pins", "no installed package breaks them")


def _matching(requirement: str) -> str | None:
    wanted = Requirement(requirement)
    found = comparable_release(wanted.name)
    return f"{wanted.name} {found}" if found is not None and found in wanted.specifier else None


def conflicts() -> Iterator[Result]:
    """Yields a failure, with its remedy, for each of `CONFLICTS` that is installed."""
    for conflict in CONFLICTS:
        if (first := _matching(conflict.first)) and (second := _matching(conflict.second)):
            yield Result("FAILED", f"{first} with {second}", f"{conflict.effect}: pip install '{conflict.remedy}'")
