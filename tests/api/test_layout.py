"""The package's layout: which modules are public, and which way imports point."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import pytest

import lowerkit
from lowerkit._hooks import HOOKS
from support import output_of

PACKAGE = Path(lowerkit.__file__).parent
CSRC = Path(__file__).parents[2] / "csrc"
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
PUBLIC = """
errors settings arm arm.process_node arm.serializer higher_order_ops higher_order_ops.map nnapi
nnapi.serializer onnx onnx.dynamo_onnx_helper onnx.map_loop onnx.symbolic_opset13
"""
# A part may import from itself and from the lines below its own. "" is the package's own face.
LAYERS = [
    ["__main__"],
    ["_cli"],
    [""],
    ["_patching"],
    ["_hooks"],
    ["higher_order_ops", "_check"],
    ["arm", "nnapi", "onnx", "_verify"],
    ["_tracing", "_weights"],
    ["_C", "_collector", "_extras", "_frames", "_moved", "_wording", "errors", "settings"],
]
C_LAYERS = [
    ["bindings"],
    ["python"],
    ["onnx", "tosa", "nnapi", "opset"],
    ["stream"],
    ["tensor"],
    ["core"],
]


def imports_of(module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES or name == "lowerkit._C" else node.module


IMPORTS = {module: {n for n in imports_of(module) if n.startswith("lowerkit")} for module in FILES}


def points_down(layers, user, used):
    depth = {part: number for number, parts in enumerate(layers) for part in parts}
    return user == used or depth[user] < depth[used]


def test_imports_point_one_way():
    def part(module):
        return [*module.split("."), ""][1]

    pairs = [(user, used) for user in IMPORTS for used in IMPORTS[user]]
    assert [pair for pair in pairs if not points_down(LAYERS, *map(part, pair))] == []


def test_there_is_no_import_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(FILES)


def test_includes_point_one_way_and_only_two_folders_know_python():
    for path in CSRC.rglob("*.[ch]"):
        folder, text = path.relative_to(CSRC).parts[0], path.read_text()
        for used in re.findall(r'#include "(\w+)/', text):
            assert points_down(C_LAYERS, folder, used), path
        assert "<Python.h>" not in text or folder == "python", path


def test_only_the_documented_modules_are_public():
    public = {name for name in FILES if "._" not in name} - {"lowerkit"}
    assert public == {f"lowerkit.{name}" for name in PUBLIC.split()}


def test_each_hook_is_one_file_with_a_name_of_its_own():
    folders = [
        path for path in (PACKAGE / "_hooks").glob("*/*.py") if path.parent.name != "contract"
    ]
    files = sorted(f"{path.parent.name}.{path.stem}" for path in folders if path.stem != "__init__")
    assert files == sorted(hook.path for hook in HOOKS)
    assert len({hook.name for hook in HOOKS} - set(lowerkit.status())) == len(HOOKS)


def test_an_old_path_is_the_same_module_as_the_new_one():
    code = """
        import importlib, sys, lowerkit
        sys.path_importer_cache.clear()
        importlib.invalidate_caches()
        from lowerkit.onnx.edits.scopes import Namespace
        import lowerkit.onnx._editor.edits.scopes as scopes
        print(Namespace is scopes.Namespace, lowerkit.stream.__spec__.name)
    """
    assert output_of(code) == "True lowerkit._weights.stream"
    with pytest.raises(ModuleNotFoundError, match=r"lowerkit\.onnx\.edits\.absent"):
        importlib.import_module("lowerkit.onnx.edits.absent")
