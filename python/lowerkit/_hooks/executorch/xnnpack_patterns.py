"""Exports XNNPACK's patterns of attention and resizing only for a graph that could hold one."""

import contextvars
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, setting, this_thread

_GRAPHS = "executorch.backends.xnnpack.partition.graphs"
_searched: contextvars.ContextVar[Any] = contextvars.ContextVar("searched", default=None)


class Patterns(NamedTuple):
    searcher: str  # the pass
    module: str
    maker: str  # a cached function of that module
    nothing: Callable[[], Any]
    marks: set[str]  # each pattern has one of these operators
    samples: list[tuple[int, ...]]  # the shapes of the random inputs that it is exported with
    fingerprints: dict[str, str]


PATTERNS = [
    Patterns(
        "ConvertToUpsampleBilinear2d",
        "bilinear_2d",
        "_get_bilinear_2d_graphs",
        dict,
        {"aten.upsample_bilinear2d.vec", "aten.index.Tensor"},
        [(1, 3, 4, 4)],
        {"53d9af9426": "executorch 1.4 to 1.6"},
    ),
    Patterns(
        "ConvertToSDPAPass",
        "sdpa",
        "get_graphs",
        list,
        {"aten.any.dim"},
        [(8, 16, 32, 64)] * 3,
        {"134477afc1": "executorch 1.4 to 1.6"},
    ),
]
# Exporting a pattern draws its inputs once in a process. We draw them at that moment all the same,
# so that a seeded script goes on to get the numbers that it gets with stock.
_drawn: set[str] = set()


def _put_off(host: ModuleType, patch: Patch, patterns: Patterns) -> None:
    module = importlib.import_module(f"{_GRAPHS}.{patterns.module}")
    require_fingerprint(module, [], patterns.fingerprints)
    cache_info = getattr(module, patterns.maker).cache_info

    def search(stock: Stock, searcher: Any, graph_module: Any) -> Any:
        with setting(_searched, this_thread.scope is not None and graph_module):
            return stock(searcher, graph_module)

    def make(stock: Stock) -> Any:
        graph_module, is_made = _searched.get(), cache_info().currsize
        targets = (node.target for node in graph_module.graph.nodes) if graph_module else ()
        if graph_module and patterns.marks.isdisjoint(getattr(x, "__name__", "") for x in targets):
            if not is_made and patterns.module not in _drawn:
                _drawn.add(patterns.module)
                for shape in patterns.samples:
                    torch.randn(shape)
            patch.count_step()
            return patterns.nothing()
        with torch.random.fork_rng([], enabled=not is_made and patterns.module in _drawn):
            return stock()

    patch.wrap(getattr(host, patterns.searcher), "call", search)
    patch.wrap(module, patterns.maker, make)


def install(host: ModuleType, patch: Patch) -> None:
    for patterns in PATTERNS:
        _put_off(host, patch, patterns)
