"""The steps of an export pass's retrace, which runs a graph and builds a new one node by node.

ExecuTorch's `ExportPass` and its twin in torch both come here. The pass still gets every callback.
"""

import copy
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node, Proxy
from torch.fx import traceback as fx_traceback
from torch.fx.node import map_arg
from torch.fx.proxy import _COPY_META_FIELDS

from lowerkit._tracing import nodes
from lowerkit._tracing.operators import keeps_inputs

_NodeSource: Any = fx_traceback.NodeSource
_CREATE = fx_traceback.NodeSourceAction.CREATE
_SCALARS = frozenset([torch.SymInt, torch.SymBool, torch.SymFloat, int, float, bool])
_OVERLOAD, _INPUTS = torch._ops.OpOverload, "eager_input_vals"
_RUNNING = "_running_node"
_text_of = functools.lru_cache(4096)(str)


class NodeText:
    """Stands in for a pass's `node_debug_str`, which few passes read."""

    def __get__(self, callback: Any, owner: Any = None) -> Any:
        node = None if callback is None else vars(callback).get(_RUNNING)
        return None if node is None else node.format_node()


def _source_of(node: Node, pass_name: str) -> Any:
    source = object.__new__(_NodeSource)
    source.pass_name, source.action = pass_name, [_CREATE]
    source.node_info = _NodeSource.NodeInfo(node.name, _text_of(node.target), id(node.graph))
    source.from_node = list(node.meta.get("from_node", ()))
    source._action_string = source._dict = None
    return source


def run_node(interpreter: Any, node: Node) -> Any:
    interpreter.node, state = node, vars(interpreter.callback)
    state.pop("node_debug_str", None)
    state[_RUNNING] = node
    outer = fx_traceback.current_meta
    try:
        if node.meta:
            source = _source_of(node, f"Interpreter_{type(interpreter).__name__}")
            fx_traceback.current_meta = {**node.meta, "from_node": [source]}
        load = interpreter.env.__getitem__
        args, kwargs = map_arg(node._args, load), map_arg(node._kwargs, load)
        return getattr(interpreter, node.op)(node.target, args, kwargs)
    except BaseException:
        state.setdefault("node_debug_str", node.format_node())
        raise
    finally:
        fx_traceback.current_meta = outer
        state.pop(_RUNNING, None)


@functools.lru_cache(4096)
def _plan_for(target: Any, edge_type: type) -> tuple[Any, str] | None:
    """The torch operator behind a target, if any, and what its nodes are named after."""
    if type(target) is torch._ops.OpOverload:
        return target, nodes.candidate_for(target.overloadpacket.__name__)
    if isinstance(target, edge_type) and type(target).__call__ is edge_type.__call__:
        return target._op, nodes.candidate_for(target)  # type: ignore[attr-defined]
    is_python = getattr(target, "__module__", None) in ("_operator", "builtins", "math")
    return (None, nodes.candidate_for(target)) if is_python else None


def _is_ordinary(tracer: Any) -> bool:
    """Whether a new node's metadata comes from the running node alone."""
    current = fx_traceback.current_meta
    return bool(
        fx_traceback.should_preserve_node_meta
        and fx_traceback.current_replay_node is None
        and not fx_traceback._is_preserving_node_seq_nr()
        and not (tracer.check_mutable_operations or tracer.record_stack_traces)
        and tracer.graph._owning_module is None
        and not (current.get("in_grad_fn") or current.get("autograd_backward"))
        and fx_traceback.GRADIENT_ACC_SPECIAL_STACK not in (current.get("stack_trace") or "")
    )


def _fill_meta(made: dict[str, Any], given: dict[str, Any]) -> None:
    current = fx_traceback.current_meta
    if trace := current.get("stack_trace"):
        made["stack_trace"] = trace
    for field in _COPY_META_FIELDS:
        if field in current:
            made[field] = None if field in given else copy.copy(current[field])
    made["seq_nr"] = torch.autograd._get_sequence_nr() - 1
    made.update(given)


def _set_value(tracer: Any, node: Node, value: Any) -> None:
    meta, kind = node.meta, type(value)
    if kind is FakeTensor or kind in _SCALARS:
        meta["val"], meta["tensor_meta"] = value, None
    elif kind in (tuple, list) and all(type(item) is FakeTensor for item in value):
        meta["val"], meta["tensor_meta"] = kind([*value]), kind([None] * len(value))
    else:
        tracer.set_metadata(node, value)


def _add(tracer: Any, op: str, target: Any, args: Any, kwargs: Any, candidate: str) -> Proxy:
    node = nodes.add(tracer.graph, op, target, args, kwargs, candidate)
    tracer.node_name_to_scope[node.name] = tracer.scope.module_path, tracer.scope.module_type
    return Proxy(node, tracer)


class Steps:
    """For one module that defines a pass class. Each step gives None where stock must run."""

    def __init__(self, host: ModuleType, tracers: tuple[type, ...]) -> None:
        self._value_type, self._tracers = host.ProxyValue, tracers
        self._edge_type = getattr(host, "EdgeOpOverload", torch._ops.OpOverload)
        self._find_bindings: Any = getattr(host, "compute_unbacked_bindings", None)

    def placeholder(self, callback: Any, name: str, arg: Any, meta: Any) -> Any:
        """The caller sets the node's value."""
        tracer = callback.tracer
        if type(tracer) not in self._tracers or type(name) is not str or not _is_ordinary(tracer):
            return None
        proxy = _add(tracer, "placeholder", name, (), {}, nodes.candidate_for(name))
        object.__setattr__(proxy.node, "meta", meta.data)
        return self._value_type(arg, proxy)

    def call(
        self,
        callback: Any,
        target: Any,
        args: Any,
        kwargs: Any,
        meta: Any,
        compute: Callable[[Any, Any, Any, Any], Any],
    ) -> Any:
        tracer = callback.tracer
        plan = _plan_for(target, self._edge_type)
        if plan is None or type(tracer) not in self._tracers or type(args) is not tuple:
            return None
        # The tracer adds this entry to the nodes of some operators, and an old one replaces it.
        if type(target) is _OVERLOAD and keeps_inputs(target) and _INPUTS not in meta.data:
            return None
        parts = nodes.split_values(self._value_type, "proxy_or_node", (args, kwargs))
        if parts is None or type(parts[1][1]) is not dict or not _is_ordinary(tracer):
            return None
        (data, keyword_data), (inputs, keyword_inputs) = parts
        op, candidate = plan
        if op is None:
            result = target(*data, **keyword_data)
        else:
            result = compute(op, data, keyword_data, meta.data.get("val"))
        proxy = _add(tracer, "call_function", target, inputs, keyword_inputs, candidate)
        _fill_meta(proxy.node.meta, meta.data)
        shape_env = self._find_bindings and getattr(callback.fake_tensor_mode, "shape_env", None)
        has_new_sizes = shape_env and shape_env.pending_fresh_unbacked_symbols
        if has_new_sizes and (bindings := self._find_bindings(shape_env, result)):
            proxy.node.meta["unbacked_bindings"] = bindings
        _set_value(tracer, proxy.node, result)
        return self._value_type(result, proxy)
