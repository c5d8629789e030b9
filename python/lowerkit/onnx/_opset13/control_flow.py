"""The graphs with blocks that the opset-13 rules call for: each builds one Loop or one If.

Nodes are made in the order that stock makes them, which decides the names in the model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.onnx._internal.torchscript_exporter import jit_utils, symbolic_helper, symbolic_opset9

Context = Any  # stock's `g`
Value = Any


def _vector(g: Context, integers: Sequence[int]) -> Value:
    return g.op("Constant", value_t=torch.tensor(integers, dtype=torch.int64))


def _collect(
    g: Context,
    trips: Value,
    piece: Callable[[Context, Value], Value],
    condition: Value,
    pass_on: Callable[[Context], Value],
) -> Value:
    """The sequence of `piece(body, trip)` for each trip."""
    loop, (body,), _ = jit_utils.add_op_with_blocks(
        g, "Loop", trips, condition, g.op("SequenceEmpty")
    )
    trip, _, pieces = (body.block.addInputToBlock() for _ in range(3))
    pieces = body.op("SequenceInsert", pieces, piece(body, trip))
    for output in (pass_on(body), pieces):
        body.block.registerOutput(output)
    return loop


def slicing_loop(
    g: Context,
    x: Value,
    bounds: Value,
    trips: Value,
    condition: Value,
    one: Value,
    axis: Value,
    squeeze: bool,
) -> Value:
    """The slices of `x` between each bound and the next."""

    def piece(body: Context, trip: Value) -> Value:
        start = body.op("Gather", bounds, trip, axis_i=0)
        end = body.op("Gather", bounds, body.op("Add", trip, one), axis_i=0)
        sliced = body.op("Slice", x, start, end, axis)
        return body.op("Squeeze", sliced, axis) if squeeze else sliced

    return _collect(g, trips, piece, condition, lambda body: body.op("Identity", condition))


def expanding_loop(
    g: Context,
    slices: Value,
    counts: Value,
    trips: Value,
    condition: Value,
    sizes_before: list[int],
    sizes_after: list[int],
    result_sizes: list[int],
) -> Value:
    """Each slice, as many times over as its count says."""

    def piece(body: Context, trip: Value) -> Value:
        count, single = (body.op("SequenceAt", sequence, trip) for sequence in (counts, slices))
        single = body.op("Unsqueeze", single, _vector(body, [len(sizes_before)]))
        before, after = _vector(body, sizes_before), _vector(body, sizes_after)
        shape = body.op("Concat", before, count, after, axis_i=0)
        copies = symbolic_opset9.expand(body, single, shape, None)
        return symbolic_helper._reshape_helper(body, copies, _vector(g, result_sizes))

    def pass_on(body: Context) -> Value:
        return body.op("Cast", condition, to_i=torch.onnx.TensorProtoDataType.BOOL)

    return _collect(g, trips, piece, condition, pass_on)


def _change_if(
    g: Context, condition: Value, value: Value, change: Callable[[Context], Value]
) -> Value:
    result, (then, otherwise), _ = jit_utils.add_op_with_blocks(g, "If", condition, n_blocks=2)
    then.block.registerOutput(change(then))
    otherwise.block.registerOutput(otherwise.op("Identity", value))
    return result


def _after_ones(g: Context, one: Value, count: Value, vector: Value) -> Value:
    return g.op("Concat", g.op("Expand", one, g.op("Reshape", count, one)), vector, axis_i=0)


def pad_repeats_if(g: Context, condition: Value, repeats: Value, missing: Value) -> Value:
    """`repeats`, after `missing` ones if the condition holds."""
    return _change_if(
        g, condition, repeats, lambda then: _after_ones(then, _vector(then, [1]), missing, repeats)
    )


def pad_shape_if(g: Context, condition: Value, x: Value, shape: Value, surplus: Value) -> Value:
    """`x`, with `-surplus` leading dims of size 1 if the condition holds."""

    def pad(then: Context) -> Value:
        one = _vector(then, [1])
        return then.op("Reshape", x, _after_ones(then, one, then.op("Abs", surplus), shape))

    return _change_if(g, condition, x, pad)


def keep_unless_one(g: Context, x: Value, dim: int) -> Value:
    """`x`, without the dim if its size is 1. The branch that keeps the rank comes first."""
    size = g.op("Gather", g.op("Shape", x), _vector(g, [dim]), axis_i=0)
    stays = g.op("Not", g.op("Equal", size, _vector(g, [1])))
    result, (then, otherwise), _ = jit_utils.add_op_with_blocks(g, "If", stays, n_blocks=2)
    then.block.registerOutput(then.op("Identity", x))
    otherwise.block.registerOutput(otherwise.op("Squeeze", x, _vector(otherwise, [dim])))
    return result.setType(x.type())
