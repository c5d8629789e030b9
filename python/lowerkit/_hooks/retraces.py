"""What the hooks on ExecuTorch's and torch's export passes share."""

from types import ModuleType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from lowerkit._hooks.contract import Patch, Stock, attribute, require_fingerprint, this_thread
from lowerkit._tracing import retracing
from lowerkit._tracing.call_results import CallResults
from lowerkit._tracing.sizes import SizeTable, is_served

# Of a pass class: the methods that ours run in place of.
REPLACED = (
    *("_fx", "placeholder", "ExportInterpreter.run_node"),
    *("ExportTracer.create_arg", "ExportTracer.set_metadata"),
)
_INTERPRETER_STEPS = (
    *("_set_current_node", "fetch_args_kwargs_from_env", "map_nodes_to_values"),
    "run_node",
)


class _Retrace:
    """The outermost retrace that is running. Those of its subgraphs share it."""

    def __init__(self) -> None:
        self.taken: set[int] | None = None
        self.is_lean: dict[type, bool] = {}


def _require_known_torch() -> None:
    fx = torch.fx
    require_fingerprint(
        fx.interpreter,
        [f"Interpreter.{x}" for x in _INTERPRETER_STEPS],
        {"386044382c": "torch 2.13 to 2.15"},
    )
    require_fingerprint(
        fx.proxy,
        ["TracerBase.create_node", "TracerBase.create_proxy", "_get_seq_nr"],
        {"7734761f60": "torch 2.13 to 2.15"},
    )
    require_fingerprint(
        fx.experimental.proxy_tensor,
        ["PythonKeyTracer.create_node"],
        {"f785f90e16": "torch 2.13", "db887d40c6": "torch 2.14 and 2.15"},
    )
    require_fingerprint(
        fx.traceback,
        ["NodeSource.__init__", "set_current_meta"],
        {"42a58fe685": "torch 2.13 and 2.14", "26654aff42": "torch 2.15"},
    )
    require_fingerprint(
        fx.graph,
        ["Graph.create_node", "_Namespace.create_name"],
        {"240af425ca": "torch 2.13 to 2.15"},
    )


def serve_passes(host: ModuleType, patch: Patch, base: Any, tracers: tuple[type, ...]) -> None:
    _require_known_torch()
    steps = retracing.Steps(host, tracers)
    # torch's twin describes an input as it does a result, and ExecuTorch's keeps it as it is.
    describes = host.__name__.startswith("torch.")

    def retrace(stock: Stock, callback: Any, graph_module: Any, inputs: Any) -> Any:
        scope = this_thread.scope
        if scope is None or not is_served():
            return stock(callback, graph_module, inputs)
        if scope[_Retrace].taken is not None:
            values = (x for x in pytree.tree_leaves(inputs) if isinstance(x, host.ProxyValue))
            scope[CallResults].give_away(value.data for value in values)
            return stock(callback, graph_module, inputs)
        scope[_Retrace].taken = set(map(id, inputs))
        try:
            return stock(callback, graph_module, inputs)
        finally:
            scope[_Retrace].taken = None

    def running(stock: Stock) -> Stock:
        def is_lean(kind: type) -> bool:
            inherited = torch.fx.Interpreter
            return all(getattr(kind, x) is getattr(inherited, x) for x in _INTERPRETER_STEPS[:-1])

        def run_node(interpreter: Any, node: Any) -> Any:
            scope, kind = this_thread.scope, type(interpreter)
            if scope is None or node.op == "output":
                return stock(interpreter, node)
            known = scope[_Retrace].is_lean
            if kind not in known:
                known[kind] = is_lean(kind)
            # Stock has the words for a node that comes before its input.
            is_sorted = interpreter.env.keys() >= node._input_nodes.keys()
            if known[kind] and is_sorted and torch.fx.traceback.should_preserve_node_meta:
                return retracing.run_node(interpreter, node)
            return stock(interpreter, node)

        return run_node

    def compute(op: Any, args: Any, kwargs: Any, old: Any) -> Any:
        scope: Any = this_thread.scope
        taken = scope[_Retrace].taken
        result, is_old = scope[CallResults].renew(op, args, kwargs, scope[SizeTable], old, taken)
        if not is_old:
            patch.count_skipped_step("a result that is new")
        return result

    def calling(stock: Stock) -> Stock:
        def call(callback: Any, kind: str, target: Any, args: Any, kwargs: Any, meta: Any) -> Any:
            scope = this_thread.scope
            if scope is None or kind != "call_function" or scope[_Retrace].taken is None:
                return stock(callback, kind, target, args, kwargs, meta)
            value = steps.call(callback, target, args, kwargs, meta, compute)
            if value is None:
                patch.count_skipped_step("an unusual operator, argument or tracer")
                return stock(callback, kind, target, args, kwargs, meta)
            patch.count_step()
            return value

        return call

    def adding_input(stock: Stock) -> Stock:
        def placeholder(callback: Any, name: str, arg: Any, meta: Any) -> Any:
            is_ours = this_thread.scope is not None and (type(arg) is FakeTensor or not describes)
            value = steps.placeholder(callback, name, arg, meta) if is_ours else None
            if value is None:
                return stock(callback, name, arg, meta)
            meta.data["val"] = arg
            if describes:
                meta.data["tensor_meta"] = None
            return value

        return placeholder

    patch.wrap(base, "call_submodule", retrace)
    patch.layer(base.ExportInterpreter, "run_node", running)
    patch.layer(base, "_fx", calling)
    patch.layer(base, "placeholder", adding_input)
    patch.put(attribute(base, "node_debug_str"), retracing.NodeText())
