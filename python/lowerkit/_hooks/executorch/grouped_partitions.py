"""Decides from bit masks whether two of XNNPACK's partitions may merge, with no graph walk."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing.reach import Reach, Unbuilt, union


class _Masks(NamedTuple):
    nodes: int
    downstream: int
    upstream: int


def _masks_of(nodes: Iterable[Any], reach: Reach) -> _Masks:
    ways = reach.bit, reach.downstream.__getitem__, reach.upstream.__getitem__
    return _Masks(*(union(map(way, nodes)) for way in ways))


def _merge(partitioner: Any, partitions: dict[int, Any], *tables: Any) -> None:
    """Each partition takes in turn every later one that no path leaves and enters again."""
    reach = Reach(partitioner.graph_module.graph)
    waiting = {number: _masks_of(each.nodes, reach) for number, each in partitions.items()}
    while waiting:
        first = next(iter(waiting))
        inside, below, above = waiting.pop(first)
        for other, (nodes, downstream, upstream) in list(waiting.items()):
            # Both sides hold every node of the two, so any other node in both lies between them.
            if (below | downstream) & (above | upstream) == inside | nodes:
                partitioner._perform_partition_merge(first, other, partitions, *tables)
                inside, below, above = inside | nodes, below | downstream, above | upstream
                del waiting[other]


def install(host: ModuleType, patch: Patch) -> None:
    partitioner = host.GroupBasedPartitioner
    if hasattr(host._DependencyViewer, "masks_of"):  # executorch 1.6 has masks of its own
        return
    steps = "_merge_partitions", "_can_merge_partitions"
    require_fingerprint(
        host,
        ["_DependencyViewer", *(f"{partitioner.__name__}.{x}" for x in steps)],
        {"a9f02076d3": "executorch 1.4 and 1.5"},
    )

    def merge(stock: Stock, self: Any, *tables: Any) -> Any:
        if this_thread.scope is None or type(self) is not partitioner:
            return stock(self, *tables)
        patch.count_step()
        return _merge(self, *tables)

    def viewer(stock: Any, graph_module: Any) -> Any:
        return stock(graph_module) if this_thread.scope is None else Unbuilt(stock, graph_module)

    patch.wrap(partitioner, "_merge_partitions", merge)
    patch.wrap(host, "_DependencyViewer", viewer)
