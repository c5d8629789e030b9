"""NNAPI's operations in NumPy, written from their definitions, with their rules on shapes.

A kernel takes an operation's inputs in order. Tensors come as real numbers, in float64 or int64.
This shares nothing with the serializer, so that it can find the serializer's mistakes.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowerkit.nnapi._errors import require

Array = NDArray[Any]
Kernel = Callable[..., Any]

_FUSED = {0: (None, None), 1: (0, None), 2: (-1, 1), 3: (0, 6)}


def _fuse(x: Array, code: int) -> Array:
    require(code in _FUSED, f"there is no fused activation {code}")
    return np.clip(x, *_FUSED[code]) if code else x


def _fused(function: Kernel) -> Kernel:
    def kernel(a: Array, b: Array, code: int) -> Array:
        require(not code or a.dtype.kind != "i", "int32 arithmetic takes no fused activation")
        return _fuse(function(a, b), code)

    return kernel


def _divide(a: Array, b: Array) -> Any:
    return a // b if a.dtype.kind == "i" else a / b


def _axis(x: Array, axis: int) -> int:
    require(-x.ndim <= axis < x.ndim, f"axis {axis} is out of range for rank {x.ndim}")
    return axis % x.ndim


def _nhwc(x: Array, is_nchw: bool) -> Array:
    require(x.ndim == 4, f"the input has rank {x.ndim}, not 4")
    return x.transpose(0, 2, 3, 1) if is_nchw else x


def _back(y: Array, is_nchw: bool) -> Array:
    return y.transpose(0, 3, 1, 2) if is_nchw else y


def _taps(
    x: Array,
    geometry: tuple[int, ...],
    kernel: tuple[int, ...],
    dilation: tuple[int, ...] = (1, 1),
    fill: float = 0,
) -> Iterator[tuple[int, int, Array]]:
    """For each cell of the kernel, what it sees of an NHWC tensor at every position."""
    left, right, top, bottom, across, down = geometry
    require(min(across, down, *kernel, *dilation) > 0, "a stride, kernel or dilation is below 1")
    tall, wide = ((size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True))
    require(
        min(geometry) >= 0 and max(left, right) < wide and max(top, bottom) < tall,
        "padding must be from 0 to below the kernel's extent",
    )
    x = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=fill)
    rows, columns = x.shape[1] - tall + 1, x.shape[2] - wide + 1
    require(rows > 0 and columns > 0, "the kernel is larger than the padded input")
    for row, column in np.ndindex(*kernel):
        y0, x0 = row * dilation[0], column * dilation[1]
        yield row, column, x[:, y0 : y0 + rows : down, x0 : x0 + columns : across]


def _pool(is_max: bool, x: Array, *options: int) -> Array:
    width, height, code, is_nchw = (*options[6:], False)[:4]
    x = _nhwc(x, bool(is_nchw))

    def fold(join: Kernel, image: Array, fill: float) -> Array:
        taps = _taps(image, options[:6], (height, width), fill=fill)
        return functools.reduce(join, (seen for _, _, seen in taps))

    if is_max:
        y = fold(np.maximum, x, -np.inf)
    else:
        y = fold(np.add, x, 0) / fold(np.add, np.ones_like(x[:1, :, :, :1]), 0)
    return _back(_fuse(y, code), bool(is_nchw))


def _check_filter(weight: Array, bias: Array, outputs_axis: int) -> None:
    require(weight.ndim == 4, f"the filter has rank {weight.ndim}, not 4")
    require(bias.shape == (weight.shape[outputs_axis],), "the bias does not match the filter")


def _convolve(
    x: Array, weight: Array, geometry: tuple[int, ...], groups: int, dilation: tuple[int, ...]
) -> Array:
    """The filter is [outputs, height, width, inputs of one group]."""
    outputs, height, width, depth = weight.shape
    require(x.shape[3] == depth * groups, "the input's channels do not match the filter")
    require(outputs % groups == 0, "the groups do not divide the output channels")
    total: Any = 0
    for row, column, seen in _taps(x, geometry, (height, width), dilation):
        cells = weight[:, row, column].reshape(groups, -1, depth)
        by_group = seen.reshape(-1, groups, depth)
        if depth == 1:
            term = by_group * cells[:, :, 0]
        else:
            term = (by_group.swapaxes(0, 1) @ cells.swapaxes(1, 2)).swapaxes(0, 1)
        total = total + term.reshape(*seen.shape[:3], outputs)
    return np.asarray(total)


def _conv_tail(
    code: int, is_nchw: bool = False, across: int = 1, down: int = 1
) -> tuple[int, bool, int, int]:
    """The last inputs of a convolution, with those that may be left out."""
    return code, is_nchw, across, down


def _conv(x: Array, weight: Array, bias: Array, *options: Any) -> Array:
    code, is_nchw, across, down = _conv_tail(*options[6:])
    _check_filter(weight, bias, 0)
    y = _convolve(_nhwc(x, is_nchw), weight, options[:6], 1, (down, across))
    return _back(_fuse(y + bias, code), is_nchw)


def _depthwise_conv(x: Array, weight: Array, bias: Array, *options: Any) -> Array:
    multiplier = options[6]
    code, is_nchw, across, down = _conv_tail(*options[7:])
    _check_filter(weight, bias, 3)
    x = _nhwc(x, is_nchw)
    require(weight.shape[0] == 1, "the filter's first size must be 1")
    require(x.shape[3] * multiplier == weight.shape[3], "the multiplier does not match the filter")
    y = _convolve(x, weight.swapaxes(0, 3), options[:6], x.shape[3], (down, across))
    return _back(_fuse(y + bias, code), is_nchw)


def _grouped_conv(x: Array, weight: Array, bias: Array, *options: Any) -> Array:
    groups, code, is_nchw = options[6:]
    _check_filter(weight, bias, 0)
    y = _convolve(_nhwc(x, is_nchw), weight, options[:6], groups, (1, 1))
    return _back(_fuse(y + bias, code), is_nchw)


def _transpose_conv(x: Array, weight: Array, bias: Array, *options: Any) -> Array:
    left, right, top, bottom, across, down, code, is_nchw = options
    _check_filter(weight, bias, 0)
    require(min(options[:4]) >= 0, "padding cannot be negative")
    require(min(across, down) > 0, "a stride is below 1")
    x = _nhwc(x, is_nchw)
    require(x.shape[3] == weight.shape[3], "the input's channels do not match the filter")
    rows, columns = (x.shape[1] - 1) * down + 1, (x.shape[2] - 1) * across + 1
    height, width = rows + weight.shape[1] - 1, columns + weight.shape[2] - 1
    y = np.zeros((len(x), height, width, len(weight)))
    for row, column in np.ndindex(*weight.shape[1:3]):
        term = x @ weight[:, row, column].T
        y[:, row : row + rows : down, column : column + columns : across] += term
    require(top + bottom < height and left + right < width, "the padding leaves nothing")
    return _back(_fuse(y[:, top : height - bottom, left : width - right] + bias, code), is_nchw)


def _fully_connected(x: Array, weight: Array, bias: Array, code: int) -> Array:
    require(x.ndim >= 2 and weight.ndim == 2, "it needs an input of rank 2 to 4, and a matrix")
    require(bias.shape == weight.shape[:1], "the bias does not match the weight")
    return _fuse(x.reshape(-1, weight.shape[1]) @ weight.T + bias, code)


def _batch_matmul(a: Array, b: Array, flips_a: bool, flips_b: bool) -> Any:
    require(a.ndim == b.ndim >= 2 and a.shape[:-2] == b.shape[:-2], "the batches must be equal")
    return (a.swapaxes(-1, -2) if flips_a else a) @ (b.swapaxes(-1, -2) if flips_b else b)


def _log_softmax(x: Array, beta: float, axis: int = -1) -> Any:
    require(beta > 0, "beta must be positive")
    shifted = beta * (x - x.max(_axis(x, axis), keepdims=True))
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _mean(x: Array, axes: Array, keeps: int) -> Any:
    return np.atleast_1d(x.mean(tuple({_axis(x, axis) for axis in axes}), keepdims=keeps > 0))


def _reshape(x: Array, shape: Array) -> Array:
    require(shape.ndim == 1 and all(size > 0 or size == -1 for size in shape), "a size is invalid")
    return x.reshape(shape)


def _transpose(x: Array, order: Array) -> Array:
    require(sorted(order) == list(range(x.ndim)), "the order is not a permutation")
    return x.transpose(order)


def _concatenate(*inputs: Any) -> Array:
    *parts, axis = inputs
    require(0 <= axis < parts[0].ndim, f"axis {axis} must be from 0 to below the rank")
    return np.concatenate(parts, axis)


def _strided_slice(x: Array, *options: Any) -> Any:
    begins, ends, steps, from_start, to_end, dropped = options
    require(begins.shape == ends.shape == steps.shape == (x.ndim,), "it needs a bound per axis")
    y = x[
        tuple(
            slice(None if from_start >> n & 1 else begin, None if to_end >> n & 1 else end, step)
            for n, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True))
        )
    ]
    return np.atleast_1d(y.squeeze(tuple(n for n in range(x.ndim) if dropped >> n & 1)))


def _gather(x: Array, axis: int, indices: Array) -> Any:
    size = x.shape[_axis(x, axis)]
    require(((indices >= 0) & (indices < size)).all(), "an index is out of range")
    return x.take(indices, axis)


def _tile(x: Array, repeats: Array) -> Any:
    require(repeats.shape == (x.ndim,), "it needs a multiple for each axis")
    return np.tile(x, repeats.tolist())


def _margins(x: Array, table: Array) -> Array:
    require(table.shape == (x.ndim, 2), f"the table has shape {table.shape}, not ({x.ndim}, 2)")
    require(table.min() >= 0, "padding cannot be negative")
    return table


def _mirror_pad(x: Array, table: Array, mode: int) -> Any:
    require(mode in (0, 1), f"there is no mode {mode}")
    require((np.add(x.shape, mode) > _margins(x, table).T).all(), "the padding is too wide")
    return np.pad(x, table, "symmetric") if mode else np.pad(x, table, "reflect")


def _resize(is_nearest: bool, x: Array, width: Any, height: Any, *flags: bool) -> Array:
    is_nchw, aligns, centres = (*flags, False, False, False)[:3]
    require(not (aligns and centres), "align_corners and half_pixel_centers exclude each other")
    x = _nhwc(x, is_nchw)
    for axis, target in [(1, height), (2, width)]:
        old = x.shape[axis]
        new = int(np.float32(old) * np.float32(target)) if isinstance(target, float) else target
        require(new > 0, "the result is empty")
        corner = int(aligns and new > 1)
        step = np.float32(old - corner) / np.float32(new - corner)
        places = (np.arange(new, dtype=np.float32) + np.float32(centres / 2)) * step
        if is_nearest:
            x = x.take(np.minimum(places + np.float32(aligns / 2), old - 1).astype(int), axis)
            continue
        places = np.clip(places - np.float32(centres / 2), 0, old - 1)
        low = places.astype(int)
        share = (places - low).reshape(-1, *[1] * (3 - axis))
        x = x.take(low, axis) * (1 - share) + x.take(np.minimum(low + 1, old - 1), axis) * share
    return _back(x, is_nchw)


KERNELS: dict[str, Kernel] = {
    "ADD": _fused(np.add),
    "SUB": _fused(np.subtract),
    "MUL": _fused(np.multiply),
    "DIV": _fused(_divide),
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "PRELU": lambda x, slope: np.where(x >= 0, x, x * slope),
    "AVERAGE_POOL_2D": functools.partial(_pool, False),
    "MAX_POOL_2D": functools.partial(_pool, True),
    "CONV_2D": _conv,
    "DEPTHWISE_CONV_2D": _depthwise_conv,
    "GROUPED_CONV_2D": _grouped_conv,
    "TRANSPOSE_CONV_2D": _transpose_conv,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "RELU": lambda x: _fuse(x, 1),
    "RELU1": lambda x: _fuse(x, 2),
    "RELU6": lambda x: _fuse(x, 3),
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "TANH": np.tanh,
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "ELU": lambda x, alpha: np.maximum(x, 0) + np.minimum(alpha * np.expm1(x), 0),
    "FLOOR": np.floor,
    "ABS": np.abs,
    "NEG": np.negative,
    "EXP": np.exp,
    "LOG": np.log,
    "SQRT": np.sqrt,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SOFTMAX": lambda *inputs: np.exp(_log_softmax(*inputs)),
    "LOG_SOFTMAX": _log_softmax,
    "MEAN": _mean,
    # The type of the result does the work of these three.
    **dict.fromkeys(["QUANTIZE", "DEQUANTIZE", "CAST"], np.asarray),
    "RESHAPE": _reshape,
    "EXPAND_DIMS": np.expand_dims,
    "TRANSPOSE": _transpose,
    "STRIDED_SLICE": _strided_slice,
    "CONCATENATION": _concatenate,
    "GATHER": _gather,
    "TILE": _tile,
    "PAD": lambda x, table: np.pad(x, _margins(x, table)),
    "PAD_V2": lambda x, table, value: np.pad(x, _margins(x, table), constant_values=value),
    "MIRROR_PAD": _mirror_pad,
    "RESIZE_BILINEAR": functools.partial(_resize, False),
    "RESIZE_NEAREST_NEIGHBOR": functools.partial(_resize, True),
}
