"""Makes and copies the nodes of a graph without searching their arguments for symbolic sizes."""

from types import ModuleType
from typing import Any

from torch.fx import graph as fx_graph

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing import nodes


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        fx_graph,
        ["Graph.create_node", "Graph.node_copy", "_Namespace.create_name"],
        {"506c717b2e": "torch 2.13 to 2.15"},
    )

    def is_ours(graph: Any, args: Any, kwargs: Any) -> bool:
        return (
            this_thread.scope is not None
            and type(graph) is fx_graph.Graph
            and type(args) is tuple
            and isinstance(kwargs, dict)
            and nodes.are_plain(args, kwargs)
            and not nodes.is_watched(graph)
        )

    def creating(stock: Stock) -> Stock:
        def create_node(
            self: Any,
            op: str,
            target: Any,
            args: Any = None,
            kwargs: Any = None,
            name: str | None = None,
            type_expr: Any = None,
        ) -> Any:
            given = args or (), kwargs or {}
            if not is_ours(self, *given):
                return stock(self, op, target, args, kwargs, name, type_expr)
            patch.count_step()
            candidate = self._target_to_str(target) if name is None else name
            return nodes.add(self, op, target, *given, candidate, type_expr)

        return create_node

    def copying(stock: Stock) -> Stock:
        def node_copy(self: Any, node: Any, arg_transform: Any = lambda x: x) -> Any:
            if this_thread.scope is None or type(node.meta) is not dict:
                return stock(self, node, arg_transform)
            args = fx_graph.map_arg(node._args, arg_transform)
            kwargs = fx_graph.map_arg(node._kwargs, arg_transform)
            twin = self.create_node(node.op, node.target, args, kwargs, node.name, node.type)
            object.__setattr__(twin, "meta", node.meta.copy())
            return twin

        return node_copy

    patch.layer(fx_graph.Graph, "create_node", creating)
    patch.layer(fx_graph.Graph, "node_copy", copying)
