"""Traces a call of one of torch's operators on traced tensors and plain values.

Nearly every call in capture is one. torch's tracer flattens its arguments three times, to look for
subclasses, constants and decompositions that such a call cannot have.
"""

import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node, Proxy
from torch.fx.experimental import proxy_tensor

from lowerkit._tracing.operators import is_built_in, keeps_inputs

_AS_THEY_ARE = frozenset(
    [int, float, bool, str, type(None), torch.dtype, torch.layout, torch.memory_format]
)
_SIZES = frozenset([torch.SymInt, torch.SymBool, torch.SymFloat])
_TRACERS = (proxy_tensor.PythonKeyTracer, proxy_tensor._ModuleStackTracer)
_aten = torch.ops.aten
_SPECIAL = (_aten.is_nonzero.default, _aten.lift_fresh.default, _aten.lift_fresh_copy.default)


class _NotPlainError(Exception):
    pass


def add_call(tracer: Any, target: Any, args: Any, kwargs: Any, candidate: str | None) -> Node:
    """`tracer.create_node`, for arguments that hold only nodes and plain values."""
    is_watched = tracer.check_mutable_operations or tracer.graph.owning_module is not None
    if is_watched or keeps_inputs(target):
        node: Node = tracer.create_node("call_function", target, args, kwargs, candidate)
    else:  # the arguments come afterwards, or the graph would search them for symbolic sizes
        node = tracer.create_node("call_function", target, (), {}, candidate)
        node._update_args_kwargs(args, kwargs)
    return node


@functools.cache
def _candidate(func: Any) -> str | None:
    """What the operator's nodes are named after, or None if the tracer treats it specially."""
    if func in _SPECIAL or torch.Tag.data_dependent_output in func.tags:
        return None
    return str(torch.fx.Graph()._target_to_str(func.overloadpacket.__name__))


def _nodes_for_tensors(items: Any, tracked: Any, sizes: list[Any]) -> list[Any]:
    """Notes each symbolic size in `sizes`, and leaves it in its place."""
    made = []
    for item in items:
        kind = type(item)
        if kind is FakeTensor:
            known = tracked.get(item)
            if known is None or known.constant is not None:
                raise _NotPlainError
            made.append(known.proxy.node)
        elif kind is list or kind is tuple:
            made.append(kind(_nodes_for_tensors(item, tracked, sizes)))
        elif kind in _AS_THEY_ARE:
            made.append(item)
        elif kind in _SIZES:
            sizes.append(item)
            made.append(item)
        elif kind is torch.device and item.type == "cpu":  # newer releases may trace an accelerator
            made.append(item)
        else:
            raise _NotPlainError
    return made


def _nodes_for_sizes(items: Any, fetch: Any) -> list[Any]:
    made = []
    for item in items:
        kind = type(item)
        if kind in _SIZES:
            found = fetch(item)
            made.append(found.node if isinstance(found, Proxy) else found)
        else:
            made.append(kind(_nodes_for_sizes(item, fetch)) if kind in (list, tuple) else item)
    return made


def node_for(mode: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Node | None:
    """Makes the call's node. If the call is not plain, it does nothing and gives None."""
    tracer, candidate = mode.tracer, _candidate(func) if is_built_in(func) else None
    if (
        candidate is None
        or type(tracer) not in _TRACERS
        or func in mode.decomposition_table
        or mode.emulate_precision_casts
    ):
        return None
    sizes: list[Any] = []
    try:
        values = _nodes_for_tensors((*args, *kwargs.values()), tracer.tensor_tracker, sizes)
    except _NotPlainError:
        return None
    if sizes:
        values = _nodes_for_sizes(values, proxy_tensor.fetch_sym_proxy(tracer))
    keywords = dict(zip(kwargs, values[len(args) :], strict=True))
    return add_call(tracer, func, tuple(values[: len(args)]), keywords, candidate)


def run(tracer: Any, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the node's operator, and makes the node the origin of the result."""
    was_lazy, tracer.enable_thunkify = tracer.enable_thunkify, True
    try:
        result = node.target(*args, **kwargs)
    finally:
        tracer.enable_thunkify = was_lazy
    return proxy_tensor.track_tensor_tree(result, Proxy(node, tracer), constant=None, tracer=tracer)
