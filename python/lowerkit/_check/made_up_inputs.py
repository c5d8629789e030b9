"""Seeded inputs for an ONNX model, for which no example was given."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto

from lowerkit._check import closeness, sizes
from lowerkit._check.subjects import Slot

_ROWS = 2
_LENGTHS = 8, 64, 224, 1
_MOST_SUMS = 4
_MOST_ELEMENTS = 1 << 28
_PASSING_ON = ("Reshape", "Cast", "Identity", "Squeeze", "Unsqueeze", "Flatten", "Slice")


def _table_rows(model: ModelProto) -> dict[str, int]:
    """For each input that indexes tables, as token ids do, the rows of the smallest."""
    tables = {tensor.name: tensor.dims[0] for tensor in model.graph.initializer if tensor.dims}
    origins = {info.name: info.name for info in model.graph.input}
    rows = collections.defaultdict(list)
    for node in model.graph.node:
        first, second, *_ = [*list(node.input[:2]), "", ""]
        if node.op_type in (*_PASSING_ON, "DequantizeLinear") and node.output:
            for known in origins, tables:
                if first in known:
                    known[node.output[0]] = known[first]
        elif node.op_type == "Gather" and first in tables and second in origins:
            rows[origins[second]].append(tables[first])
    return {name: min(counts) for name, counts in rows.items()}


def _values(slot: Slot, shape: Sequence[int], rows: int, generator: Any) -> Any:
    if np.prod(shape, dtype=float) > _MOST_ELEMENTS:
        raise ValueError(f"the input {slot.name!r} is too large to make up; give --inputs")
    if slot.dtype == "object":
        return np.full(shape, "a", object)
    dtype = np.dtype(slot.dtype)
    if "mask" in slot.name.lower() or slot.dtype == "bool":
        return np.ones(shape, dtype)
    if closeness.is_float(dtype) or dtype.kind == "c":
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(dtype)
    return np.asarray(generator.integers(max(rows, 1), size=shape)).astype(dtype)


def candidates(model: ModelProto, slots: Sequence[Slot]) -> Iterator[list[Any]]:
    """Sets of inputs to try in turn, until the model takes one."""
    axes = {x: at for slot in slots for at, x in enumerate(slot.dims or ()) if isinstance(x, str)}
    rows = _table_rows(model)
    seen = []
    for length in _LENGTHS:
        plain = {name: length if axis else min(_ROWS, length) for name, axis in axes.items()}
        # A mask over a cache is as long as the past and the new tokens together.
        masks = [x for slot in slots if "mask" in slot.name for x in (slot.dims or ())[1:]]
        others = [name for name, axis in axes.items() if axis]
        sums = [x for x in dict.fromkeys([*masks, *others]) if x in axes][:_MOST_SUMS]
        for known in plain, *(plain | {x: length + n} for x in sums for n in (length, 1)):
            known = {name: sizes.evaluate(name, known) or known[name] for name in axes}
            shapes = [
                [known[x] if isinstance(x, str) else x for x in slot.dims or ()] for slot in slots
            ]
            if shapes not in seen:
                seen.append(shapes)
                generator = np.random.default_rng(0)
                yield [
                    _values(slot, shape, rows.get(slot.name, 2), generator)
                    for slot, shape in zip(slots, shapes, strict=True)
                ]
