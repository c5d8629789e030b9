"""Promotes types from the values that tracing has recorded, where stock runs the graph again.

A node's recorded value is what running it would give, as long as its inputs have theirs. A node is
run if it is promoted, or if an input came out otherwise, as a size that depends on data does.
"""

import logging
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.onnx._internal.fx.passes import type_promotion as stock

from lowerkit._tracing.settings import is_autocast_on

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ARITHMETIC = (operator.add.__module__, math.__name__, torch.sym_min.__module__)  # on sizes
_Node = torch.fx.Node


def _described(value: Any) -> Any:
    """Equal for values that no operator can tell apart."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            return object()
        sizes = *value.shape, *value.stride(), value.storage_offset()
        return value.dtype, value.device, *map(_described, sizes)
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if isinstance(value, _SYMBOLIC):
        return value.node.pytype, value.node.expr
    return type(value), value


def why_stock_must_run(interpreter: Any) -> str | None:
    if type(interpreter) is not stock._TypePromotionInterpreter:
        return "the interpreter is a custom one"
    if is_autocast_on():
        return "autocast is on"
    targets = {node.target for node in interpreter.graph.nodes}
    if any(isinstance(t, torch._ops.OpOverload) and t._schema.is_mutable for t in targets):
        return "the graph writes to a tensor"
    return None


class Promotion:
    """One run of stock's interpreter. `run_node` stands in for the interpreter's."""

    def __init__(
        self, interpreter: Any, replayed: Callable[[], None], declined: Callable[[str], None]
    ) -> None:
        self._interpreter, self._replayed, self._declined = interpreter, replayed, declined
        self._operators: dict[Any, tuple[str | None, Any]] = {}
        self._unpromoted: set[Any] = set()  # the keys of calls that needed nothing
        self._changed: set[Any] = set()  # the nodes whose value is not the recorded one
        self._is_quiet = not stock.logger.isEnabledFor(logging.INFO)
        # torch notes on a tensor the symbols that came from its data, so that must be a new tensor.
        self._on_data = {n for n in interpreter.graph.nodes if n.meta.get("unbacked_bindings")}
        for _ in range(2):  # the second step is for an input that is one of several results
            self._on_data.update([s for n in self._on_data for s in n.all_input_nodes])

    def _about(self, node: Any) -> tuple[str | None, Any]:
        """Why a call of this node's operator must run, and its rule."""
        target = node.target
        rule = stock.get_type_promotion_rule(node, self._interpreter.type_promotion_table)
        if isinstance(target, torch._ops.OpOverload):
            is_known = target.namespace in ("aten", "prims")
        else:
            is_known = getattr(target, "__module__", None) in _ARITHMETIC
        if rule is not None and type(rule).__module__ != stock.__name__:
            return "the operator has a custom rule", rule
        return None if is_known else "the operator is custom or of higher order", rule

    def _kind(self, argument: Any) -> Any:
        """All that a rule reads of an argument."""
        if type(argument) is _Node:
            value = self._interpreter.env[argument]
            return (value.dtype, value.ndim) if isinstance(value, torch.Tensor) else type(value)
        if isinstance(argument, list | tuple):
            return tuple(map(self._kind, argument))
        return argument if isinstance(argument, str | torch.dtype) else (type(argument),)

    def run_node(self, node: Any) -> Any:
        interpreter = self._interpreter
        if node.op != "call_function":
            if node.op == "placeholder" and node.meta.get("val") is not None:
                return interpreter.placeholder(node.target, node.args, node.kwargs)
            return type(interpreter).run_node(interpreter, node)
        target, recorded = node.target, node.meta.get("val")
        if (about := self._operators.get(target)) is None:
            about = self._operators[target] = self._about(node)
        reason, rule = about
        if node in self._on_data or not self._changed.isdisjoint(node._input_nodes):
            reason = "a size depends on data, or an input has another layout once promoted"
        if reason is not None:
            self._declined(reason)
            return self._compared(node, recorded, type(interpreter).run_node(interpreter, node))
        if recorded is None and target is not torch.ops.aten._assert_tensor_metadata.default:
            return self._compared(node, recorded, type(interpreter).run_node(interpreter, node))
        self._replayed()
        if rule is None:
            return recorded
        args, kwargs = node.args, node.kwargs
        key = target, *map(self._kind, args), *kwargs, *map(self._kind, kwargs.values())
        if key in self._unpromoted:
            return recorded
        with interpreter._set_current_node(node):
            interpreter._maybe_promote_node(node, rule)
        if node in interpreter.env:  # stock has promoted it, and run it
            return self._compared(node, recorded, interpreter.env[node])
        if self._is_quiet:
            self._unpromoted.add(key)
        return recorded

    def _compared(self, node: Any, recorded: Any, value: Any) -> Any:
        env = self._interpreter.env
        # A cast back to the recorded type has taken the node's place, and has been run already.
        final, result = (node.next, env[node.next]) if node.next in env else (node, value)
        if _described(result) != _described(recorded):
            self._changed.add(final)
        return value
