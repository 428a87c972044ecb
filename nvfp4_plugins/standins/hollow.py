"""Builds stub packages, from which any name can be imported but raises `NotImplementedError` when called."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any


def hollow(package: str, absent: Collection[str] = (), classes: bool = False) -> Callable[[str], Any]:
    """Returns a module `__getattr__` for a stub package, and makes all its submodules importable.

    The `absent` names stay missing. With `classes`, the stubs are classes, so that they can be subclassed.
    """

    def attribute(name: str) -> Any:
        if name.startswith("__") or name in absent:
            raise AttributeError(name)

        def refuse(*arguments: Any, **keywords: Any) -> None:
            raise NotImplementedError(f"the stand-in for {package} has no {name}")

        return type(name, (), {"__init__": refuse}) if classes else refuse

    class Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
            if name.startswith(f"{package}.") and name.rpartition(".")[2] not in absent:
                return importlib.machinery.ModuleSpec(name, self, is_package=True)
            return None

        def exec_module(self, module: ModuleType) -> None:
            vars(module)["__getattr__"] = attribute

    sys.meta_path.append(Submodules())
    return attribute
