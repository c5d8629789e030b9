"""The `opset13` target: the TorchScript exporter's lowering of operators."""

import contextvars
import functools
import importlib
import inspect
import sys
import weakref
from types import ModuleType
from typing import Any

import torch

from lowerkit import _C
from lowerkit._hooks.seams import (
    Patch,
    SeamError,
    Stock,
    require_mentions,
    require_parameters,
    setting,
)
from lowerkit.onnx import symbolic_opset13
from lowerkit.onnx._opset13 import interpreter, provenance

# One of these may be what is importing torch.onnx, so their names are read only when called.
from lowerkit.onnx._torchscript import graph_walks

_OPSET = 13
_VECTOR_NORM = "aten::linalg_vector_norm"
_EXPORTER = "torch.onnx._internal.torchscript_exporter"
_LINT = "_jit_pass_lint"

# The graphs that this thread's export has checked, while it optimizes.
_linted: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("linted", default=None)


class _CachingInspect:
    """Stands in for `inspect` where stock reads a function's signature at each call of it."""

    def __init__(self) -> None:
        self._signatures: weakref.WeakKeyDictionary[Stock, inspect.Signature]
        self._signatures = weakref.WeakKeyDictionary()

    def signature(self, function: Stock, **options: Any) -> inspect.Signature:
        if options or not inspect.isfunction(function):
            return inspect.signature(function, **options)
        if function not in self._signatures:
            self._signatures[function] = inspect.signature(function)
        return self._signatures[function]

    def __getattr__(self, name: str) -> Any:
        return getattr(inspect, name)


def _exporter(name: str) -> ModuleType:
    return importlib.import_module(f"{_EXPORTER}.{name}")


def _replace_symbolic(patch: Patch, operator: str) -> None:
    name = operator.removeprefix("aten::").replace("::", "_")
    group = _exporter("registration").registry.get_function_group(operator)
    if group is None or not group._functions.in_base(_OPSET):
        raise SeamError(f"{operator} has no function of its own at opset {_OPSET}")
    versions = group._functions
    stock = versions._base[_OPSET]

    @functools.wraps(stock)
    def serve(*args: Any, **kwargs: Any) -> Any:
        # A reference to this can outlive the patch.
        if not patch.is_applied:
            return stock(*args, **kwargs)
        patch.tally.count_call()
        return getattr(symbolic_opset13, name)(*args, **kwargs)

    def undo() -> None:
        if versions._base[_OPSET] is serve:
            versions.set_base(_OPSET, stock)

    # Users' functions are overrides, which the registry keeps above its base.
    patch.change(lambda: versions.set_base(_OPSET, serve), undo)
    # Stock's helpers import from the first of these at each call, and users from the second.
    for module in (
        _exporter("symbolic_opset13"),
        importlib.import_module("torch.onnx.symbolic_opset13"),
    ):
        if getattr(module, name, None) is stock:
            patch.replace(module, name, serve)


def _mend_vector_norm(patch: Patch) -> None:
    """It has no function at opset 13, but it is what tracing makes of a Frobenius norm."""
    helpers = _exporter("symbolic_helper")
    parameters = "g", "self", "ord", "dim", "keepdim", "dtype"
    require_parameters(helpers._linalg_vector_norm_helper, *parameters)

    def norm(stock: Stock, g: Any, *args: Any, **kwargs: Any) -> Any:
        if g.opset < _OPSET or kwargs:
            return stock(g, *args, **kwargs)
        return interpreter.lower(_VECTOR_NORM, g, stock, *args)

    patch.wrap(helpers, "_linalg_vector_norm_helper", norm)


def _replace_look_up(patch: Patch, base_opset: int) -> None:
    registration = _exporter("registration")
    group_type = registration._SymbolicFunctionGroup
    require_parameters(group_type.get, "self", "opset")
    require_mentions(group_type.get, ["_dispatch_opset_version", "_functions"])
    require_mentions(registration.OverrideDict.__getitem__, ["_merged"])

    def get(self: Any, opset: int) -> Any:
        return _C.opset_find(self._functions._merged, opset, base_opset)

    patch.replace(group_type, "get", get)


def _replace_node_creation(patch: Patch) -> None:
    jit_utils = _exporter("jit_utils")
    require_parameters(jit_utils._add_op, "graph_context", "opname", "args", "outputs", "kwargs")
    require_mentions(jit_utils.GraphContext.op, ["_add_op"])
    require_mentions(jit_utils._add_op, ["block", "params_dict", "new_nodes", "_create_node"])
    require_mentions(jit_utils._create_node, ["_jit_pass_onnx_node_shape_type_inference"])

    def add_op(graph_context: Any, opname: str, *args: Any, outputs: int = 1, **kwargs: Any) -> Any:
        patch.tally.count_call()
        return _C.opset_add_node(interpreter.HOST, graph_context, opname, args, outputs, kwargs)

    patch.replace(jit_utils, "_add_op", add_op)


def _replace_walks(patch: Patch) -> None:
    utils = _exporter("utils")
    require_parameters(utils._apply_friendly_debug_names, "graph", "params")
    require_mentions(utils._apply_friendly_debug_names, ["unique", "kind", "setDebugName"])
    require_parameters(utils._split_tensor_list_constants, "g", "block")
    require_mentions(utils._split_tensor_list_constants, ["_is_constant_tensor_list"])

    def split_constants(stock: Stock, g: Any, block: Any) -> None:
        # Stock calls itself for each inner block, and those need no second search.
        if block is not g or graph_walks.may_hold_tensor_lists(g, utils._is_constant_tensor_list):
            stock(g, block)

    patch.replace(utils, "_apply_friendly_debug_names", graph_walks.name_values)
    patch.wrap(utils, "_split_tensor_list_constants", split_constants)


def _keep_state_while_optimizing(patch: Patch) -> None:
    """The rules run inside this call, and have no other way to see the weights."""

    def optimize(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        with (
            setting(_linted, []),
            setting(provenance.weights, kwargs.get("params_dict")),
            setting(provenance.verdicts, {}),
        ):
            return stock(*args, **kwargs)

    patch.wrap(_exporter("utils"), "_optimize_graph", optimize)


def _lint_each_graph_once(patch: Patch) -> None:
    """Stock checks the graph's links after almost every pass. We check the model's graph, what the
    symbolic functions make of it, and the final copy. Between those, only torch's passes run."""
    utils = _exporter("utils")
    require_mentions(utils._optimize_graph, [_LINT, "_jit_pass_onnx", "_jit_pass_canonicalize"])
    optimize_code = inspect.unwrap(utils._optimize_graph).__code__

    def lint(stock: Stock, graph: Any) -> None:
        linted = _linted.get()
        # A custom symbolic may ask for a check of its own. Frame 1 is the patch's wrapper.
        if linted is None or sys._getframe(2).f_code is not optimize_code:
            stock(graph)
        elif not any(graph is other for other in linted):
            linted.append(graph)
            stock(graph)

    patch.wrap(torch._C, _LINT, lint)


def install(host: ModuleType, patch: Patch) -> None:
    _exporter("symbolic_opset13")  # registers stock's functions
    for operator, *_ in _C.opset_tables()[0]:
        if operator != _VECTOR_NORM:
            _replace_symbolic(patch, operator)
    _mend_vector_norm(patch)
    _replace_look_up(patch, host._constants.ONNX_BASE_OPSET)
    _replace_node_creation(patch)
    _replace_walks(patch)
    _keep_state_while_optimizing(patch)
    _lint_each_graph_once(patch)
    patch.replace(_exporter("symbolic_helper"), "inspect", _CachingInspect())
