"""Stock's small helpers on operands and shapes, for code that imports them."""

import enum
import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from lowerkit.nnapi._codes import FLOAT, INT, QUANT8, QUANT16_ASYMM, QUANT16_SYMM

_ITEM_BYTES = {FLOAT: 4, INT: 4, QUANT8: 1, QUANT16_SYMM: 2, QUANT16_ASYMM: 2}


class DimOrder(enum.Enum):
    PRESUMED_CONTIGUOUS = 0
    CHANNELS_LAST = 1
    SCALAR_OR_VECTOR = 2
    UNKNOWN_CONSTANT = 999


class Operand(NamedTuple):
    """`shape` is PyTorch's, whatever the dim order. A size of 0 is known at load time."""

    op_type: int
    shape: tuple[int, ...]
    dim_order: DimOrder
    scale: float
    zero_point: int

    def use_nchw(self) -> bool:
        if self.dim_order not in (DimOrder.PRESUMED_CONTIGUOUS, DimOrder.CHANNELS_LAST):
            raise ValueError(f"Unknown dim order: {self.dim_order} is neither NCHW nor NHWC")
        return self.dim_order is DimOrder.PRESUMED_CONTIGUOUS


class ConvPoolArgs2d(NamedTuple):
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_t: int
    pad_b: int
    pad_l: int
    pad_r: int
    dilation_h: int
    dilation_w: int
    group: int


def approx_equal(lhs: float, rhs: float, tolerance: float = 1e-6) -> bool:
    return abs(lhs - rhs) <= tolerance * min(abs(lhs), abs(rhs))


def tensor_size(op_type: int, dims: Iterable[int]) -> int:
    """In bytes."""
    return _ITEM_BYTES[op_type] * math.prod(dims)


def change_element(tup: Iterable[Any], index: int, value: Any) -> tuple[Any, ...]:
    items = [*tup]
    items[index] = value
    return (*items,)


def broadcast_shapes(shape1: Sequence[int], shape2: Sequence[int]) -> tuple[int, ...]:
    pairs = [*zip_longest(reversed(shape1), reversed(shape2), fillvalue=1)][::-1]
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(f"Cannot broadcast shapes: {shape1} and {shape2}")
    return tuple(b if a == 1 else a for a, b in pairs)


def get_conv_pool_shape(
    image_shape: Sequence[int], args: ConvPoolArgs2d, out_ch: int, transpose: bool
) -> tuple[int, int, int, int]:
    def along(size: int, kernel: int, dilation: int, stride: int, padding: int) -> int:
        overhang = (kernel - 1) * dilation + 1 - padding
        moved = (size - 1) * stride + overhang if transpose else (size - overhang) // stride + 1
        return moved if size else 0

    batch, _, height, width = image_shape
    return (
        batch,
        out_ch,
        along(height, args.kernel_h, args.dilation_h, args.stride_h, args.pad_t + args.pad_b),
        along(width, args.kernel_w, args.dilation_w, args.stride_w, args.pad_l + args.pad_r),
    )


def fix_shape(shape: Sequence[int], dim_order: DimOrder) -> Sequence[int]:
    """The shape as NNAPI sees it."""
    if not isinstance(dim_order, DimOrder):
        raise ValueError(f"Bad dim_order: {dim_order!r}")
    if dim_order is DimOrder.SCALAR_OR_VECTOR and len(shape) > 1:
        raise AssertionError(f"shape {shape} is neither a scalar nor a vector")
    return (shape[0], *shape[2:], shape[1]) if dim_order is DimOrder.CHANNELS_LAST else shape


def reverse_map_dim(dim_order: DimOrder, d: int) -> int:
    """PyTorch's axis for axis `d` of the NNAPI operand."""
    if dim_order is DimOrder.CHANNELS_LAST:
        return fix_shape(range(4), dim_order)[d]
    if dim_order not in (DimOrder.PRESUMED_CONTIGUOUS, DimOrder.SCALAR_OR_VECTOR):
        raise AssertionError(f"{dim_order} has no order of axes")
    return d


def flex_name(op_id: int, dim: int) -> str:
    return "_".join(("s", str(op_id), str(dim)))
