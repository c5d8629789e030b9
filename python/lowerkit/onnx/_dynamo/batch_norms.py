"""Folds a batch norm into a layer without holding the scaled weights.

Stock's rule runs on a few ones in place of the weights, which gives the factor of each channel.
The product is computed when it is read, from a copy-on-write view of the weights, so a later change
to the model does not reach it. Where torch can give no such view, it goes to a scratch file.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from lowerkit._weights import lazy_copies, stream, torch_memory
from lowerkit._weights.computed import Shelf, runs_of_rows
from lowerkit.onnx._dynamo.ir_payloads import TORCH_CLASSES, ComputedTensor

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def is_worth_deferring(tensor: Any) -> bool:
    """Whether it is large, and of a kind that we read as stock does."""
    if tensor.nbytes < lazy_copies.MIN_BYTES or tensor.dtype not in _FLOATS:
        return False
    if type(tensor) in TORCH_CLASSES:
        is_plain = type(tensor.raw) in torch_memory.PLAIN_CLASSES
        is_dense = is_plain and tensor.raw.layout is torch.strided
        return is_dense and not torch_memory.why_unreadable(tensor.raw)
    return type(tensor) is ir.Tensor and type(tensor.raw) is np.ndarray


def _shape_of_factors(rule: Any, layer: Any) -> list[int]:
    """That of the smallest weights with the layer's output channels."""
    dims = layer.inputs[1].const_value.shape.dims
    shape = [1] * len(dims)
    if layer.op_type == "ConvTranspose":
        shape[:2] = layer.attributes.get_int("group", 1), dims[1]
    else:
        axis = rule.get_filters_axis(layer.attributes)
        shape[axis] = dims[axis]
    return shape


def _lazy_copy(weights: Any) -> NDArray[Any] | None:
    if not isinstance(weights, torch.Tensor) or not lazy_copies.fills_storage(weights):
        return None
    storage = lazy_copies.of_storage(weights)
    if storage is None:
        return None
    return torch_memory.as_array(lazy_copies.upon(storage, weights), pin=False)


def _scaled(weights: NDArray[Any], factors: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Each row of the factors serves an equal share of the weights' rows."""
    share = len(weights) // len(factors)
    for rows in runs_of_rows(len(weights), weights.nbytes):
        yield weights[rows] * factors[np.arange(rows.start, rows.stop) // share]


def _from_shelf(shelf: Shelf, place: stream.FileRange) -> Iterator[stream.FileRange]:
    """Holds the shelf, and so keeps its file open."""
    yield place


def fold(
    rule: Any, layer: Any, by_stock: Callable[[], Any], shelf: Shelf
) -> tuple[Any, str | None]:
    """What `by_stock` gives, and why the weights had to be computed now, if they had to."""
    value = layer.inputs[1]
    tensor = value.const_value
    value.const_value = ir.Tensor(np.ones(_shape_of_factors(rule, layer), tensor.dtype.numpy()))
    try:
        replacement = by_stock()
    finally:
        value.const_value = tensor
    fused = replacement.new_initializers[0]
    factors, reason = fused.const_value.numpy(), None
    fused.shape = ir.Shape(tensor.shape.dims)
    fetch: Callable[[], Iterator[stream.Segment]]
    if (weights := _lazy_copy(tensor.raw)) is not None:
        fetch = functools.partial(_scaled, weights, factors)
    else:
        is_array = type(tensor.raw) is np.ndarray
        weights = tensor.raw if is_array else torch_memory.as_array(tensor.raw, pin=False)
        try:
            place = shelf.put(_scaled(weights, factors), weights.size * factors.itemsize)
            fetch = functools.partial(_from_shelf, shelf, place)
            reason = "weights that torch cannot share went to a scratch file"
        except OSError:
            fetch = functools.partial(iter, list(_scaled(weights, factors)))
            reason = "there was no room for a scratch file"
    fused.const_value = ComputedTensor(fetch, fused.dtype, tensor.shape.dims)
    return replacement, reason
