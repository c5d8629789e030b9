"""Sorts the graph in place after each partition is cut out, where stock copies every node."""

import collections
import functools
import operator
from types import ModuleType
from typing import Any

import torch
from torch.fx import graph as fx_graph
from torch.fx.passes import tools_common

from lowerkit import _C
from lowerkit._hooks.contract import Patch, Stock, require_fingerprint
from lowerkit._hooks.lowering_steps import is_lowering

_aten = torch.ops.aten
_ARITHMETIC = "add mul sub floordiv truediv mod le lt ge gt eq ne"
# Stock places these as early as it can, so that sizes are checked before they are used.
_URGENT = {
    *(id(getattr(operator, name)) for name in _ARITHMETIC.split()),
    *map(id, [_aten.sym_constrain_range.default, _aten.sym_constrain_range_for_size.default]),
    *map(id, [_aten._assert_async.msg, _aten.scalar_tensor.default, _aten._assert_scalar.default]),
}


def _breadth_first(graph: Any) -> list[Any]:
    """Stock's order. It lacks the nodes that lie on a cycle."""
    missing = {node: len(node._input_nodes) for node in graph.nodes}
    ready = collections.deque(node for node, count in missing.items() if not count)
    order = []
    while ready:
        order.append(node := ready.popleft())
        for user in node.users:
            missing[user] -= 1
            if not missing[user]:
                (ready.appendleft if id(user.target) in _URGENT else ready.append)(user)
    return order


def _new_namespace(order: list[Any]) -> Any:
    """That of a copy of these nodes, or None if the copy would rename one."""
    space, names = fx_graph._Namespace(), [node.name for node in order]
    tables = fx_graph._illegal_names, space._used_names, space._base_count
    space._obj_to_name = dict(zip(order, names, strict=True))
    return space if list(map(functools.partial(_C.take_name, *tables), names)) == names else None


def _arrange(graph: Any, order: list[Any]) -> None:
    last, position = graph._root, dict(zip(order, range(len(order)), strict=True)).__getitem__
    for node in order:
        if last._next is not node:
            last._next.prepend(node)
        if len(users := node.users) > 1:
            node.users = dict.fromkeys(sorted(users, key=position))
        last = node


def install(host: ModuleType, patch: Patch) -> None:
    if not hasattr(host, "legalize_graph"):  # executorch 1.6 sorts in place itself
        return
    require_fingerprint(tools_common, ["legalize_graph"], {"6a3e6643b8": "torch 2.13 and 2.14"})
    require_fingerprint(fx_graph, ["_Namespace"], {"905db0254e": "torch 2.13 and 2.14"})

    def legalize(stock: Stock, module: Any) -> Any:
        graph = module.graph
        if not is_lowering() or type(graph) is not fx_graph.Graph:
            return stock(module)
        order = _breadth_first(graph)
        space = _new_namespace(order) if len(order) == len(graph.nodes) else None
        if space is None:
            patch.count_skipped_step("a cycle, or a name that a copy changes")
            return stock(module)
        _arrange(graph, order)
        graph._graph_namespace = space
        for output in graph.find_nodes(op="output"):
            output.meta = output.meta.copy()  # an earlier partition's output may have the same one
        module.recompile()
        patch.count_step()
        return module

    patch.wrap(host, "legalize_graph", legalize)
