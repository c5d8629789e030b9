"""Gives an operator the traced sizes that it cannot do without, unless they can vary.

After some operators, stock takes every size to be the traced one, dynamic or not. The rules keep
dynamic sizes dynamic, and shape inference may then lose the static ones too. Trial runs at other
input sizes tell the two kinds apart.
"""

import collections
import contextvars
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lowerkit.onnx._opset13.control_flow import Context, Value
from lowerkit.onnx._opset13.trial_run import ASSIGNMENT, Run, Shape, TrialRuns, blank, example
from lowerkit.onnx._torchscript.graph_walks import inputs_of, outputs_of

# Runs at the traced sizes, each with other data, for the sizes that depend on data.
_DATA_RUNS = 3


def _other_sizes(traced: int) -> tuple[int, ...]:
    """A multiple suits a model that divides the axis, and the extremes get past a slice's bound."""
    return traced + 1, 2 * traced, 8 * traced, max(traced // 2, 1), 1


def _pairs(source: Value, lowered: Value) -> Iterator[tuple[Value, Value]]:
    """The tensors in an argument: each in the source graph, and as it was lowered."""
    kind = lowered.node().kind()
    if isinstance(lowered.type(), torch.TensorType) and kind != "prim::TupleConstruct":
        yield source, lowered
    elif kind == "prim::TupleConstruct":  # a quantized tensor, with its scale and zero point
        yield source, lowered.node().inputsAt(0)
    elif kind == source.node().kind() == "prim::ListConstruct":
        for items in zip(inputs_of(source.node()), inputs_of(lowered.node()), strict=False):
            yield from _pairs(*items)


def _computed_from(value: Value) -> Iterator[Value]:
    for use in value.uses():
        node = use.user
        yield from outputs_of(node.owningBlock().owningNode() or node)
        yield from outputs_of(node)


class LostSizes:
    """Those of one export. Nothing is worked out until an operator asks."""

    def __init__(self, graph: Any, weights: Mapping[str, Any]) -> None:
        self._graph, self._weights = graph, weights
        self._traced_types: dict[int, Any] = {}
        # The values that are computed from a retyped node, and those that are yet to be followed.
        self._retyped: set[int] = set()
        self._unvisited: list[Value] = []

    def remember(self, source: Value) -> None:
        """Keeps the traced type of a value that is about to get a dynamic one."""
        self._traced_types.setdefault(source.unique(), source.type())

    def _traced(self, source: Value) -> torch.Tensor | None:
        while source.node().kind() == ASSIGNMENT:
            source = source.node().inputsAt(0)
        kind = self._traced_types.get(source.unique(), source.type())
        sizes = kind.sizes() if isinstance(kind, torch.TensorType) else None
        return None if sizes is None else blank(sizes, kind.dtype())

    def note_retyped(self, node: Any) -> None:
        """The rules have typed this source node's results, where stock may have frozen them."""
        self._unvisited.extend(outputs_of(node))

    def _follows_a_retyped_node(self, source: Value) -> bool:
        while self._unvisited:
            if (number := (value := self._unvisited.pop()).unique()) not in self._retyped:
                self._retyped.add(number)
                self._unvisited.extend(_computed_from(value))
        return source.unique() in self._retyped

    def is_lost(self, source: Value, lowered: Value, dim: int) -> bool:
        """Whether the size is unknown, where stock may have had the traced one."""
        sizes = lowered.type().varyingSizes()
        is_unknown = bool(sizes) and sizes[dim] is None
        return (
            is_unknown and self._follows_a_retyped_node(source) and self._traced(source) is not None
        )

    def _axes(self, source: Value) -> list[tuple[int, int]]:
        """Each traced size of an input, after a symbol. A dynamic axis has a negative symbol."""
        traced = self._traced(source)
        if traced is None:
            return []
        return list(zip(source.type().symbolic_sizes(), traced.shape, strict=True))

    def _changes(self) -> list[dict[int, int]]:
        """New sizes by symbol. Axes of different names may yet have to agree, so those of equal
        size also change together, and so do all."""
        inputs = self._graph.inputs()
        axes = {symbol: size for each in inputs for symbol, size in self._axes(each) if symbol < 0}
        alike = collections.defaultdict(list)
        for symbol, size in axes.items():
            alike[size].append(symbol)
        changes: list[dict[int, int]] = []
        for group in [*([symbol] for symbol in axes), *alike.values(), list(axes)]:
            for sizes in zip(*(_other_sizes(axes[symbol]) for symbol in group), strict=True):
                if (change := dict(zip(group, sizes, strict=True))) not in changes:
                    changes.append(change)
        return changes

    def _inputs(self, change: Mapping[int, int]) -> Iterator[tuple[int, Any]]:
        for source in self._graph.inputs():
            if source.debugName() in self._weights:
                yield source.unique(), self._weights[source.debugName()]
            elif (traced := self._traced(source)) is not None:
                shape = [change.get(*axis) for axis in self._axes(source)]
                yield source.unique(), example(shape, traced.dtype)

    @functools.cached_property
    def _runs(self) -> list[Run]:
        trials, runs = TrialRuns(self._graph, self._traced), []
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for seed, change in enumerate([*[{}] * _DATA_RUNS, *self._changes()]):
                torch.default_generator.manual_seed(seed)
                runs.append(trials.run(dict(self._inputs(change)), is_as_traced=seed == 0))
        return runs

    def _fixed_sizes(self, source: Value, traced: Shape, is_needed: bool) -> list[int | None]:
        """The traced sizes that no run has changed."""
        if source.unique() not in self._runs[0].shapes:
            # The runs do not get this far. Only a batch is sure to stay where it is.
            axes = (axis for each in self._graph.inputs() for axis in self._axes(each)[1:])
            has_only_batches = all(symbol >= 0 for symbol, _ in axes)
            return [size if dim and has_only_batches else None for dim, size in enumerate(traced)]
        runs = (run for run in self._runs if run.is_whole or not is_needed)
        # A run may change the rank, at a `squeeze`, or leave nothing, which torch does not check.
        shapes = (run.shapes.get(source.unique(), traced) for run in runs)
        telling = (shape for shape in shapes if len(shape) == len(traced) and 0 not in shape)
        return [
            sizes[0] if len(set(sizes)) == 1 else None
            for sizes in zip(traced, *telling, strict=True)
        ]

    def _restore(self, source: Value, lowered: Value, is_needed: bool) -> bool:
        kind, traced = lowered.type(), self._traced(source)
        if traced is None or not self._follows_a_retyped_node(source):
            return False
        known = kind.varyingSizes() or [None] * traced.dim()
        if None not in known or len(known) != traced.dim():
            return False
        fixed = self._fixed_sizes(source, tuple(traced.shape), is_needed)
        sizes = [new if size is None else size for size, new in zip(known, fixed, strict=True)]
        if sizes == kind.varyingSizes():
            return False
        lowered.setType(kind.with_sizes(sizes))
        return True

    def restore(self, node: Any, arguments: Any, *, is_needed: bool) -> bool:
        """Types the lowered arguments of a source node with the traced sizes that cannot vary.
        Says whether any has gained a size.

        If the node cannot do without them, a change counts only in a run that the model finishes.
        """
        pairs = [
            pair
            for source, lowered in zip(inputs_of(node), arguments, strict=False)
            if isinstance(lowered, torch.Value)
            for pair in _pairs(source, lowered)
        ]
        return sum(self._restore(*pair, is_needed) for pair in pairs) > 0


# Those of the export that this thread is in.
current: contextvars.ContextVar[LostSizes | None] = contextvars.ContextVar("sizes", default=None)


def note_retyped(g: Context) -> None:
    if (sizes := current.get()) is not None and g.original_node is not None:
        sizes.note_retyped(g.original_node)
