"""Stock's small helpers on operands and shapes, for code that imports them."""

import enum
import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from lowerkit.nnapi._codes import FLOAT, INT, QUANT8, QUANT16_ASYMM, QUANT16_SYMM

_ITEM_BYTES = {FLOAT: 4, INT: 4, QUANT8: 1, QUANT16_SYMM: 2, QUANT16_ASYMM: 2}


class DimOrder(enum.Enum):
    """How NNAPI's axes of an operand relate to PyTorch's.

    Example:
        >>> DimOrder(1).name
        'CHANNELS_LAST'
    """

    PRESUMED_CONTIGUOUS = 0
    CHANNELS_LAST = 1
    SCALAR_OR_VECTOR = 2
    UNKNOWN_CONSTANT = 999


class Operand(NamedTuple):
    """The description of a tensor in an NNAPI model.

    Attributes:
        op_type: An `NNAPI_OperandCode`.
        shape: PyTorch's shape, whatever the dim order. A size of 0 is known at load time.
        dim_order: A `DimOrder`.
        scale, zero_point: Those of a quantized tensor, and otherwise 0.

    Example:
        >>> Operand(3, (1, 3, 8, 8), DimOrder.CHANNELS_LAST, 0.0, 0).use_nchw()
        False
    """

    op_type: int
    shape: tuple[int, ...]
    dim_order: DimOrder
    scale: float
    zero_point: int

    def use_nchw(self) -> bool:
        """The layout flag that NNAPI's operations on images take: True for NCHW, False for NHWC."""
        if self.dim_order not in (DimOrder.PRESUMED_CONTIGUOUS, DimOrder.CHANNELS_LAST):
            raise ValueError(f"Unknown dim order: {self.dim_order} is neither NCHW nor NHWC")
        return self.dim_order is DimOrder.PRESUMED_CONTIGUOUS


class ConvPoolArgs2d(NamedTuple):
    """The geometry of a 2-D convolution or pool.

    Attributes:
        kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w: For height and width.
        pad_t, pad_b, pad_l, pad_r: The padding at the top, bottom, left and right.
        group: The number of groups.

    Example:
        >>> ConvPoolArgs2d(3, 3, 2, 2, 1, 1, 1, 1, 1, 1, group=1).stride_h
        2
    """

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
    """Whether two numbers are nearly equal.

    Args:
        lhs, rhs: The numbers.
        tolerance: The largest difference, as a share of the smaller magnitude.

    Example:
        >>> approx_equal(0.1 + 0.2, 0.3)
        True
    """
    return abs(lhs - rhs) <= tolerance * min(abs(lhs), abs(rhs))


def tensor_size(op_type: int, dims: Iterable[int]) -> int:
    """The bytes that a tensor takes.

    Args:
        op_type: The `NNAPI_OperandCode` of a tensor.
        dims: Its shape.

    Example:
        >>> tensor_size(NNAPI_OperandCode.TENSOR_FLOAT32, (2, 3))
        24
    """
    return _ITEM_BYTES[op_type] * math.prod(dims)


def change_element(tup: Iterable[Any], index: int, value: Any) -> tuple[Any, ...]:
    """A copy of a tuple, with one item replaced.

    Args:
        tup: The tuple.
        index, value: Which item, and what takes its place.

    Example:
        >>> change_element((1, 3, 8), 1, 0)
        (1, 0, 8)
    """
    items = [*tup]
    items[index] = value
    return (*items,)


def broadcast_shapes(shape1: Sequence[int], shape2: Sequence[int]) -> tuple[int, ...]:
    """The shape that two shapes broadcast to. Raises ValueError if there is none.

    Args:
        shape1, shape2: The shapes, which may differ in rank.

    Example:
        >>> broadcast_shapes((2, 1, 4), (3, 1))
        (2, 3, 4)
    """
    pairs = [*zip_longest(reversed(shape1), reversed(shape2), fillvalue=1)][::-1]
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(f"Cannot broadcast shapes: {shape1} and {shape2}")
    return tuple(b if a == 1 else a for a, b in pairs)


def get_conv_pool_shape(
    image_shape: Sequence[int], args: ConvPoolArgs2d, out_ch: int, transpose: bool
) -> tuple[int, int, int, int]:
    """The NCHW shape of a convolution's or a pool's result. A flexible size, 0, stays 0.

    Args:
        image_shape: The input's NCHW shape.
        args: The geometry.
        out_ch: The number of the result's channels.
        transpose: Whether it is a transposed convolution.

    Example:
        >>> args = ConvPoolArgs2d(3, 3, 2, 2, 1, 1, 1, 1, 1, 1, 1)
        >>> get_conv_pool_shape((1, 3, 8, 8), args, 16, False)
        (1, 16, 4, 4)
    """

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
    """The shape as NNAPI sees it.

    Args:
        shape: PyTorch's shape.
        dim_order: The operand's `DimOrder`.

    Example:
        >>> fix_shape((1, 3, 8, 9), DimOrder.CHANNELS_LAST)
        (1, 8, 9, 3)
    """
    if not isinstance(dim_order, DimOrder):
        raise ValueError(f"Bad dim_order: {dim_order!r}")
    if dim_order is DimOrder.SCALAR_OR_VECTOR and len(shape) > 1:
        raise AssertionError(f"shape {shape} is neither a scalar nor a vector")
    return (shape[0], *shape[2:], shape[1]) if dim_order is DimOrder.CHANNELS_LAST else shape


def reverse_map_dim(dim_order: DimOrder, d: int) -> int:
    """PyTorch's axis for an axis of an NNAPI operand.

    Args:
        dim_order: The operand's `DimOrder`.
        d: The axis as NNAPI sees it.

    Example:
        >>> reverse_map_dim(DimOrder.CHANNELS_LAST, 3)
        1
    """
    if dim_order is DimOrder.CHANNELS_LAST:
        return fix_shape(range(4), dim_order)[d]
    if dim_order not in (DimOrder.PRESUMED_CONTIGUOUS, DimOrder.SCALAR_OR_VECTOR):
        raise AssertionError(f"{dim_order} has no order of axes")
    return d


def flex_name(op_id: int, dim: int) -> str:
    """The variable that holds a flexible size in stock's load-time script.

    Args:
        op_id, dim: The operand's number, and the axis.

    Example:
        >>> flex_name(4, 2)
        's_4_2'
    """
    return "_".join(("s", str(op_id), str(dim)))
