"""Lowers the operators of opset 13 by rule tables in C, which mend stock's wrong graphs."""

import importlib
from types import ModuleType
from typing import Any

from lowerkit import _C
from lowerkit._hooks.contract import Patch, Stock, attribute, require_fingerprint, setting
from lowerkit._hooks.torchscript import exporter_module, wrap_symbolic
from lowerkit._hooks.torchscript.opset13_vector_norm import VECTOR_NORM
from lowerkit.onnx import symbolic_opset13
from lowerkit.onnx._opset13 import function_bodies, provenance

_OPSET = 13
_FINGERPRINTS = {"438ff78f72": "torch 2.9 to 2.10", "f4c3a41622": "torch 2.11 to 2.16"}


def _replace_symbolic(patch: Patch, operator: str) -> None:
    name = operator.removeprefix("aten::").replace("::", "_")

    def serve(_: Stock, *args: Any, **kwargs: Any) -> Any:
        patch.count_call()
        return getattr(symbolic_opset13, name)(*args, **kwargs)

    stock, ours = wrap_symbolic(patch, operator, _OPSET, serve)
    # Stock's helpers import from the first of these at each call, and users from the second.
    for module in (
        exporter_module("symbolic_opset13"),
        importlib.import_module("torch.onnx.symbolic_opset13"),
    ):
        if getattr(module, name, None) is stock:
            patch.put(attribute(module, name), ours)


def _find_functions(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    classes = stock(*args, **kwargs)
    function_bodies.classes.set(classes)
    return classes


def _forget_functions(stock: Stock) -> None:
    function_bodies.classes.set(())
    stock()


def _optimize(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """The rules run inside this call, and have no other way to see the weights."""
    with setting(provenance.weights, kwargs.get("params_dict")), setting(provenance.verdicts, {}):
        return stock(*args, **kwargs)


def install(_: ModuleType, patch: Patch) -> None:
    # This import also registers stock's functions.
    require_fingerprint(exporter_module("symbolic_opset13"), [], _FINGERPRINTS)
    for operator, *_rules in _C.opset_tables()[0]:
        if operator != VECTOR_NORM:
            _replace_symbolic(patch, operator)
    utils = exporter_module("utils")
    patch.wrap(utils, "_optimize_graph", _optimize)
    patch.wrap(utils, "_setup_trace_module_map", _find_functions)
    patch.wrap(utils, "_reset_trace_module_map", _forget_functions)
