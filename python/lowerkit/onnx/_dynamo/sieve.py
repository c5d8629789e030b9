"""Lets stock's loop over a graph run on the nodes that we leave to it."""

from collections.abc import Iterator
from typing import Any


class Sieve:
    """A graph that shows a pass only some of its nodes. `nodes` deals with the others meanwhile."""

    def __init__(self, graph: Any, nodes: Iterator[Any]) -> None:
        self._graph, self._shown = graph, nodes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._graph, name)

    def __len__(self) -> int:
        return len(self._graph)

    def __iter__(self) -> Iterator[Any]:
        return self._shown

    __reversed__ = __iter__
