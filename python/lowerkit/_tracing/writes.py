"""Finds, before a graph runs, which of its values may be written to, reshaped or returned.

The answers err on the safe side: a call may share memory with its inputs, and write to them,
unless torch's schema says that it does not.
"""

import functools
import operator

import torch
from torch.fx import Graph, Node, map_arg

from lowerkit._tracing.operators import is_built_in, may_alias, written_arguments

NEVER = -1
RESHAPED = "a tensor whose shape is changed in place"


def _may_alias(node: Node) -> bool:
    return not is_built_in(node.target) or may_alias(node.target)


def reshapes_in_place(node: Node) -> bool:
    return torch.Tag.inplace_view in getattr(node.target, "tags", ())


def _written_by(node: Node) -> list[Node]:
    if not node.op.startswith("call") or node.target is operator.getitem:
        return []
    if not is_built_in(node.target):
        return list(node.all_input_nodes)
    written: list[Node] = []
    for at, name in written_arguments(node.target):
        map_arg(node.args[at] if at < len(node.args) else node.kwargs.get(name), written.append)
    return written


class Writes:
    """Nodes count from 0 in the graph's order."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # For a node, the last one that may write to its result or to a view of that.
        self.last: dict[Node, int] = {}
        self.returned: set[Node] = set()
        # torch changes these with the arithmetic that made their wrappers, which ours lack.
        self.reshaped: set[Node] = set()
        last = self.last
        for position, node in zip(
            range(len(graph.nodes) - 1, -1, -1), reversed(graph.nodes), strict=True
        ):
            for source in _written_by(node):
                last[source] = max(last.get(source, NEVER), position)
            if reshapes_in_place(node):
                self.reshaped.update(node.all_input_nodes)
            is_returned = node.op == "output" or node in self.returned
            if not (is_returned or node in last):
                continue
            if _may_alias(node):
                for source in node.all_input_nodes:
                    last[source] = max(last.get(source, NEVER), last.get(node, NEVER))
                    if is_returned:
                        self.returned.add(source)
                    if node in self.reshaped:
                        self.reshaped.add(source)

    @functools.cached_property
    def last_to_bases(self) -> dict[Node, int]:
        """Like `last`, but it also has the writes to all that the result may be a view of."""
        found: dict[Node, int] = {}
        for node in self._graph.nodes:
            bases = node.all_input_nodes if _may_alias(node) else ()
            found[node] = max([self.last.get(node, NEVER), *(found[base] for base in bases)])
        return found
