"""Which nodes of a graph lead to which. A set of nodes is an integer, with a bit for each."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Graph, Node


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


class Reach:
    def __init__(self, graph: Graph) -> None:
        self._nodes = list(graph.nodes)
        self._positions = {node: at for at, node in enumerate(self._nodes)}

    def bit(self, node: Node) -> int:
        return 1 << self._positions[node]

    def _closures(self, nodes: Iterable[Node], step: Callable[[Any], Any]) -> dict[Node, int]:
        masks: dict[Node, int] = {}
        for node in nodes:
            masks[node] = self.bit(node) | union(masks.get(near, 0) for near in step(node))
        return masks

    @functools.cached_property
    def downstream(self) -> dict[Node, int]:
        """For each node, itself and all that it leads to."""
        return self._closures(reversed(self._nodes), operator.attrgetter("users"))

    @functools.cached_property
    def upstream(self) -> dict[Node, int]:
        """For each node, itself and all that lead to it."""
        return self._closures(self._nodes, operator.attrgetter("all_input_nodes"))


class Unbuilt:
    """Stands for stock's sets of each node's relatives, which are built if someone asks."""

    def __init__(self, viewer_type: type, graph_module: Any) -> None:
        self._build = functools.partial(viewer_type, graph_module)
        self._viewer: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._viewer = self._viewer or self._build()
        return getattr(self._viewer, name)
