"""Rules for the package's source that ruff and the import order do not cover."""

import ast
import graphlib

import pytest
from helpers import ROOT


def test_no_module_imports_itself_through_others():
    """This counts imports inside functions too. The import order allows cycles within a layer."""
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("nvfp4_plugins", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100

    imports["nvfp4_plugins.errors"] = {"nvfp4_plugins.cli"}
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports).prepare()


def test_every_public_function_and_class_has_a_docstring():
    """A family's `describe` is covered by its file's docstring."""
    bare = [
        f"{path.relative_to(ROOT)}: {node.name}"
        for path in (ROOT / "nvfp4_plugins").rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_")
        if not ast.get_docstring(node) and (path.parent.name, node.name) != ("families", "describe")
    ]
    assert bare == []
