"""Lowers the operators of opset 13 by rule tables in C, which mend stock's wrong graphs."""

import functools
import importlib
from types import ModuleType
from typing import Any

from lowerkit import _C
from lowerkit._hooks.contract import (
    Patch,
    Slot,
    Stock,
    UnknownHostError,
    attribute,
    require_fingerprint,
    setting,
)
from lowerkit._hooks.torchscript import exporter_module
from lowerkit._hooks.torchscript.opset13_vector_norm import VECTOR_NORM
from lowerkit.onnx import symbolic_opset13
from lowerkit.onnx._opset13 import provenance

_OPSET = 13
_FINGERPRINTS = {"438ff78f72": "torch 2.9 to 2.10", "f4c3a41622": "torch 2.11 to 2.16"}


def _replace_symbolic(patch: Patch, operator: str) -> None:
    name = operator.removeprefix("aten::").replace("::", "_")
    group = exporter_module("registration").registry.get_function_group(operator)
    if group is None or not group._functions.in_base(_OPSET):
        raise UnknownHostError(f"{operator} has no function of its own at opset {_OPSET}")
    versions = group._functions
    stock = versions._base[_OPSET]

    def serve(_: Stock, *args: Any, **kwargs: Any) -> Any:
        patch.count_call()
        return getattr(symbolic_opset13, name)(*args, **kwargs)

    ours = patch.wrapper(stock, serve)
    # Users' functions are overrides, which the registry keeps above its base.
    set_base = functools.partial(versions.set_base, _OPSET)
    patch.put(Slot((id(versions), _OPSET), lambda: versions._base[_OPSET], set_base), ours)
    # Stock's helpers import from the first of these at each call, and users from the second.
    for module in (
        exporter_module("symbolic_opset13"),
        importlib.import_module("torch.onnx.symbolic_opset13"),
    ):
        if getattr(module, name, None) is stock:
            patch.put(attribute(module, name), ours)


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
    patch.wrap(exporter_module("utils"), "_optimize_graph", _optimize)
