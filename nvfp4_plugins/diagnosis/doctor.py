"""Checks an installation: versions, entry points, the hosts' seams, the card and the kernels."""

import os
import warnings
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, entry_points, version
from typing import Literal, NamedTuple

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import SettingError
from ..learners.verl import seams as verl_seams
from ..models.loading import default_device
from ..ops.backend import kernel_path
from ..samplers.vllm import seams as vllm_seams
from ..seams import missing_seams
from .selfcheck import CHECKS

HOSTS = {"verl": verl_seams, "vllm": vllm_seams}
SUPPORTED = {
    "torch": "==2.11.*",
    "triton": "==3.6.*",
    "transformers": ">=5.9,<5.18",
    **{host: f"=={seams.RELEASE}" for host, seams in HOSTS.items()},
}
# A group, our name in it, and the variable by which its host can hide us.
_ENTRY_POINTS = (
    ("nvfp4_plugins", "nvfp4", None),
    ("verl.plugins", "nvfp4_plugins", "VERL_USE_EXTERNAL_PLUGINS"),
    ("vllm.general_plugins", "nvfp4_plugins", "VLLM_PLUGINS"),
)


class Result(NamedTuple):
    status: Literal["ok", "absent", "FAILED"]
    subject: str
    detail: str


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def examine() -> Iterator[Result]:
    yield from _versions()
    yield from _entry_points()
    yield from _seams()
    yield from _kernels()


def _versions() -> Iterator[Result]:
    for package, supported in SUPPORTED.items():
        found, remedy = _installed(package), f"pip install '{package}{supported}'"
        if found is None:
            yield Result("absent", package, f"to use it: {remedy}")
        elif Version(found).base_version in SpecifierSet(supported):
            yield Result("ok", package, found)
        else:
            yield Result("FAILED", package, f"{found} is not a supported release: {remedy}")


def _entry_points() -> Iterator[Result]:
    for group, name, variable in _ENTRY_POINTS:
        allowed, subject = os.environ.get(variable or ""), f"entry point {group}"
        everything = allowed is None or (group == "verl.plugins" and allowed.strip().lower() == "auto")
        if name not in entry_points(group=group).names:
            yield Result("FAILED", subject, "missing: install nvfp4-plugins with pip, as PYTHONPATH alone has none")
        elif not everything and name not in map(str.strip, (allowed or "").split(",")):
            yield Result("FAILED", subject, f"hidden by {variable}={allowed}: add {name} to it, or unset it")
        else:
            yield Result("ok", subject, name)


def _seams() -> Iterator[Result]:
    for host, seams in HOSTS.items():
        if _installed(host) is None:
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # verl warns of each optional engine that is not installed
            missing = missing_seams(seams.SEAMS)
        for seam in missing:
            yield Result("FAILED", f"{host} seam", f"{seam}: install {host}=={seams.RELEASE} with its dependencies")
        if not missing:
            yield Result("ok", f"{host} seams", f"all {len(seams.SEAMS)} are there")


def _kernels() -> Iterator[Result]:
    device = default_device()
    try:
        path = kernel_path(device)
    except SettingError as error:
        yield Result("FAILED", "device", str(error))
        return
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        yield Result("ok", "device", f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}: the {path} kernels")
    else:
        yield Result("ok", "device", f"no GPU that torch can use: the {path} path, on the CPU")
    for subject, check in CHECKS.items():
        try:
            problem = check(device)
        except Exception as error:  # Triton fails in many ways, for instance without a C compiler
            problem = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        remedy = "do not train here before this passes. Install the supported torch and Triton, and a C compiler"
        yield (
            Result("FAILED", subject, f"{problem}; {remedy}") if problem else Result("ok", subject, "self-check passed")
        )
