"""Lowers `map_impl` to an ONNX Loop, for the default exporter.

A Scan would read better, but onnxruntime cannot scan zero rows.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.onnx._internal.exporter import _core, _registration
from torch.onnx._internal.exporter._torchlib.ops.hop import call_op

from lowerkit.onnx._dynamo.body_versions import convert_bodies_of

__all__ = ["TRANSLATIONS", "lower_map"]

_INT64 = ir.TensorType(ir.DataType.INT64)
_BOOL = ir.TensorType(ir.DataType.BOOL)


def _constant(**attribute: Any) -> Any:
    return call_op("Constant", **attribute)[0]


def _size(value: Any, axis: int) -> Any:
    return call_op("Shape", value, start=axis, end=axis + 1)[0]


def _loop_body(body: Any, xs: Sequence[Any], operands: Sequence[Any]) -> Any:
    """Builds the Loop's subgraph, which reads `xs` and the operands from the graph around it."""

    def value(name: str, value_type: Any, shape: Any) -> Any:
        return ir.Value(name=f"{body.name}_{name}", type=value_type, shape=shape)

    index, goes_on = value("index", _INT64, ir.Shape([])), value("goes_on", _BOOL, ir.Shape([]))
    still_goes_on = value("still_goes_on", _BOOL, ir.Shape([]))
    rows = [value(f"row_{n}", x.type, x.shape) for n, x in enumerate(body.inputs[: len(xs)])]
    results = [value(f"result_{n}", y.type, y.shape) for n, y in enumerate(body.outputs)]
    nodes = [
        ir.node("Identity", [goes_on], outputs=[still_goes_on]),
        *(ir.node("Gather", [x, index], outputs=[row]) for x, row in zip(xs, rows, strict=True)),
        ir.node(body.name, [*rows, *operands], domain=body.domain, outputs=results),
    ]
    return ir.Graph([index, goes_on], [still_goes_on, *results], nodes=nodes, name=body.name)


def _with_full_shape(column: Any, row_shape: Any, count: Any, sizes: dict[Any, Any]) -> Any:
    """Reshapes a Loop's output to its true shape, if a row's sizes are dynamic.

    After zero rows a runtime cannot know those sizes, and makes them zero.
    """
    if row_shape is None or row_shape.is_static():
        return column
    if not all(isinstance(size, int) or size in sizes for size in row_shape):
        return column
    pieces = [
        _constant(value_ints=[size]) if isinstance(size, int) else _size(*sizes[size])
        for size in row_shape
    ]
    return call_op("Reshape", column, *call_op("Concat", count, *pieces, axis=0), allowzero=1)[0]


def lower_map(body: Any, xs: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """Emit the Loop for one `map_impl` node. The exporter calls it, through `TRANSLATIONS`.

    Args:
        body: The body, as an `onnx_ir.Function`.
        xs: The values to slice along their first axis.
        operands: The body's other inputs.

    Example:
        >>> torch.onnx.export(program, custom_translation_table=TRANSLATIONS)
    """
    operands = [x if isinstance(x, ir.Value) else _constant(value=ir.tensor(x)) for x in operands]
    count = _size(xs[0], 0)
    columns = call_op(
        "Loop",
        *call_op("Squeeze", count),
        _constant(value=ir.tensor(True)),
        _num_outputs=len(body.outputs),
        body=_loop_body(body, xs, operands),
    )
    convert_bodies_of([columns[0].producer(), *body])
    sizes = {size: (x, axis) for x in (*operands, *xs) for axis, size in enumerate(x.shape or ())}
    return [
        _with_full_shape(column, row.shape, count, sizes)
        for column, row in zip(columns, body.outputs, strict=True)
    ]


_MAP = torch.ops.higher_order.map_impl

# For the `custom_translation_table` of `torch.onnx.export`.
TRANSLATIONS = {_MAP: lower_map}


def registry_entries() -> list[Any]:
    """The lowering as entries of the exporter's registry, for real and for complex tensors."""
    return [
        _registration.OnnxDecompMeta(
            lower_map, _MAP, None, is_complex=is_complex, skip_signature_inference=True
        )
        for is_complex in (False, True)
    ]


def offer_to_running_export() -> None:
    """Without the `map` target: adds the lowering to the registry that this one export has made."""
    export_code = inspect.unwrap(_core.export).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not export_code:
        frame = frame.f_back
    registry = None if frame is None else frame.f_locals.get("registry")
    if registry is not None and not registry.is_registered(_MAP):
        for entry in registry_entries():
            registry._register(_MAP, entry)
