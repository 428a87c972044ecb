"""`nvfp4 doctor`: checks the installed libraries, trainers and engines, the models, the GPU and the kernels.

It must work in a broken environment, so torch, the trainers and the engines are imported only in a child process.
"""

import functools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from . import attachment, imports, packages
from .packages import PATCH_POINTS
from .result import Check, Result, results_of

__all__ = ["PATCH_POINTS", "Result", "examine"]


def examine() -> Iterator[Result]:
    """Runs all checks, and yields each result as soon as it is known."""
    for subject, check in {
        "libraries": packages.libraries,
        "trainers and engines": packages.frameworks,
        "pins": packages.pins,
        "known conflicts": packages.conflicts,
        "entry points": attachment.plugin_entry_points,
        "patches": attachment.patches,
    }.items():
        yield from results_of(subject, check)
    installed = imports.installed_frameworks()
    frameworks = [(f"{name} import", functools.partial(imports.framework, name)) for name in installed]
    yield from _in_a_child([*frameworks, ("models", imports.models), ("kernels", imports.kernels)])


def _silence() -> None:
    """Discards the child's output, since trainers and engines print warnings as they are imported."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)


def _in_a_child(checks: list[tuple[str, Check]]) -> Iterator[Result]:
    """Runs the checks in a child process, and starts a new one after each failed check or import.

    A library that was built for another torch can crash its process, and a failed import leaves modules half loaded.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence) as child:
        for index, (subject, check) in enumerate(checks):
            try:
                results = child.submit(results_of, subject, check).result()
            except BrokenProcessPool:
                causes = "a compiled library may have been built for another torch or CUDA, or memory ran out"
                results = [Result("FAILED", subject, f"the process crashed during this check: {causes}")]
            yield from results
            if any(result.status == "FAILED" or result.subject.endswith(" import") for result in results):
                yield from _in_a_child(checks[index + 1 :])
                return
