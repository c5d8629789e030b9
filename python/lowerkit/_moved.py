"""Keeps each module that has moved importable at the path that a release gave it.

A package that has lost modules puts `PATH_ENTRY` last in its `__path__`. Python asks `_Finder`
about that entry, so nothing stands in the way of any other import.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

# Below `lowerkit`: the old path, and the new one.
_MOVES = {
    "cli": "_cli",
    "collector": "_collector",
    "duplicates": "_weights.duplicates",
    "edit_command": "_cli.edit",
    "extras": "_extras",
    "files": "_weights.files",
    "import_watch": "_patching.import_watch",
    "launcher": "_cli.launcher",
    "patching": "_patching.switches",
    "progress": "_weights.progress",
    "releases": "_patching.releases",
    "stream": "_weights.stream",
    "tensor": "_weights.tensor",
    "torch_memory": "_weights.torch_memory",
    "verification": "_verify.against_stock",
    "wording": "_wording",
    "arm.encoding": "arm._encoding",
    "arm.folding": "arm._folding",
    "arm.signature": "arm._signature",
    "higher_order_ops.bits": "higher_order_ops._traced.integer_outputs",
    "higher_order_ops.draws": "higher_order_ops._traced.random_draws",
    "higher_order_ops.eager": "higher_order_ops._eager.loop",
    "higher_order_ops.graph_repair": "higher_order_ops._traced.graph_repair",
    "higher_order_ops.interception": "higher_order_ops._eager.interception",
    "higher_order_ops.layout": "higher_order_ops._eager.layout",
    "higher_order_ops.literals": "higher_order_ops._traced.literals",
    "higher_order_ops.no_rows": "higher_order_ops._eager.no_rows",
    "higher_order_ops.stacking": "higher_order_ops._eager.stacking",
    "higher_order_ops.traced": "higher_order_ops._traced.recording",
    "higher_order_ops.tracing": "higher_order_ops._traced.choice",
    "nnapi.codes": "nnapi._codes",
    "nnapi.decoding": "nnapi._simulator.decoding",
    "nnapi.errors": "nnapi._errors",
    "nnapi.evaluation": "nnapi._simulator.evaluation",
    "nnapi.extensions": "nnapi._convert.extensions",
    "nnapi.host": "nnapi._simulator.device",
    "nnapi.kernels": "nnapi._simulator.kernels",
    "nnapi.operands": "nnapi._convert.operands",
    "nnapi.records": "nnapi._convert.records",
    "nnapi.rounding": "nnapi._convert.rounding",
    "nnapi.rules": "nnapi._simulator.rules",
    "nnapi.sources": "nnapi._convert.sources",
    "onnx.body_versions": "onnx._dynamo.body_versions",
    "onnx.call_stacks": "_tracing.call_stacks",
    "onnx.control_flow": "onnx._opset13.control_flow",
    "onnx.edits": "onnx._editor.edits",
    "onnx.elements": "onnx._file.elements",
    "onnx.graph_walks": "onnx._torchscript.graph_walks",
    "onnx.ir_payloads": "onnx._dynamo.ir_payloads",
    "onnx.lowering": "onnx._opset13.interpreter",
    "onnx.lowerings": "onnx._dynamo.lowering_table",
    "onnx.model_view": "onnx._editor.model_view",
    "onnx.program": "onnx._dynamo.program",
    "onnx.protos": "onnx._file.protos",
    "onnx.provenance": "onnx._opset13.provenance",
    "onnx.rewrite_rules": "onnx._dynamo.rewrite_rules",
    "onnx.rule_tables": "onnx._opset13.rule_tables",
    "onnx.skeleton": "onnx._file.skeleton",
    "onnx.storage": "onnx._editor.storage",
    "onnx.torchscript": "onnx._torchscript.weight_steps",
    "onnx.weight_reach": "onnx._torchscript.weight_reach",
}
# The old paths that were packages. Their modules have moved with them.
_PACKAGES = ("onnx.edits", "onnx.storage")

PATH_ENTRY = f"{__file__}/old-paths"


def new_path(old_path: str) -> str | None:
    name = old_path.removeprefix("lowerkit.")
    package, _, module = name.rpartition(".")
    if package in _PACKAGES:
        return f"lowerkit.{_MOVES[package]}.{module}"
    return f"lowerkit.{_MOVES[name]}" if name in _MOVES else None


class _Loader:
    def __init__(self, path: str) -> None:
        self._path = path

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        # An old package stays an empty one, or Python would load its modules a second time.
        if not hasattr(placeholder, "__path__"):
            sys.modules[placeholder.__name__] = importlib.import_module(self._path)

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        code = f"import runpy; runpy.run_module({self._path!r}, run_name='__main__')"
        return compile(code, "<moved module>", "exec")


class _Finder:
    def __init__(self, entry: str) -> None:
        if entry != PATH_ENTRY:
            raise ImportError(entry)

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        path = new_path(name)
        if path is None or importlib.util.find_spec(path) is None:
            return None
        spec = ModuleSpec(name, _Loader(path))  # type: ignore[arg-type]
        if name.removeprefix("lowerkit.") in _PACKAGES:
            spec.submodule_search_locations = [PATH_ENTRY]
        return spec


sys.path_hooks.append(_Finder)
