"""A constant's values as the bytes of a TOSA type. A value that it cannot hold is an error."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lowerkit._weights import stream
from lowerkit._weights.tensor import to_numpy


class _Integer(NamedTuple):
    bits: int
    low: int
    high: int


def _signed(bits: int) -> _Integer:
    return _Integer(bits, -(1 << bits - 1), (1 << bits - 1) - 1)


_INTEGERS = {
    "BOOL": _Integer(8, 0, 1),
    "INT4": _Integer(4, -7, 7),  # TOSA leaves out -8
    "MXINT8": _signed(8),
    **{f"INT{bits}": _signed(bits) for bits in (8, 16, 32, 48, 64)},
}
_FLOATS = {
    "FP32": np.float32,
    "FP16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP8E4M3": ml_dtypes.float8_e4m3fn,
    "FP8E5M2": ml_dtypes.float8_e5m2,
    "FP8UE8M0": ml_dtypes.float8_e8m0fnu,
    "FP6E2M3": ml_dtypes.float6_e2m3fn,
    "FP6E3M2": ml_dtypes.float6_e3m2fn,
    "FP4E2M1": ml_dtypes.float4_e2m1fn,
}


class _Constant(NamedTuple):
    name: str
    values: NDArray[Any]
    kind: str

    def refuse(self, is_bad: NDArray[Any], allowed: str) -> NoReturn:
        index = tuple(map(int, np.unravel_index(np.argmax(is_bad), is_bad.shape)))
        raise ValueError(
            f"constant {self.name!r} has the value {self.values[index]} at index {index}, "
            f"but {self.kind} holds {allowed}"
        )


def _pack(constant: _Constant, field: _Integer, noun: str = "integers") -> stream.Segment:
    values, (bits, low, high) = constant.values, field
    allowed = f"{noun} from {low} to {high}"
    if values.dtype.kind not in "biu":
        values = values.astype(np.float64)
        is_good = (values == np.rint(values)) & (values >= low) & (values < float(high + 1))
        if not is_good.all():
            constant.refuse(~is_good, allowed)
        values = values.astype(np.int64)
    elif values.size and not low <= int(values.min()) <= int(values.max()) <= high:
        wide = values.view(np.uint8) if values.dtype.kind == "b" else values
        constant.refuse((wide < low) | (wide > high), allowed)
    return values if values.itemsize * 8 == bits else stream.Packed(values, bits, low, high)


def _as_integers(constant: _Constant) -> stream.Segment:
    field, values = _INTEGERS[constant.kind], constant.values
    # ExecuTorch has no unsigned type, and carries uint8 as the bits of an INT8.
    is_whole = values.dtype.kind == "i" or values.dtype == np.uint8
    if is_whole and field == _signed(values.itemsize * 8):
        return values
    return _pack(constant, field)


def _converted(constant: _Constant, dtype: Any) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        wide = constant.values.astype(np.float64)
        result = to_numpy(constant.values, dtype=dtype)
        limits = ml_dtypes.finfo(dtype)
        if limits.bits < 8:  # these saturate, and have no NaN
            is_lost = ~(np.abs(wide) <= float(limits.max))
        else:
            back = result.astype(np.float64)
            is_lost = ~np.isfinite(back) & (back != wide) & ~np.isnan(wide)
    if is_lost.any():
        constant.refuse(is_lost, f"values from {float(limits.min)} to {float(limits.max)}")
    return result


def _as_floats(constant: _Constant) -> stream.Segment:
    dtype, values = _FLOATS[constant.kind], constant.values
    bits = ml_dtypes.finfo(dtype).bits
    # torch has no 6-bit type, so ExecuTorch holds the codes in a uint8 each.
    if values.dtype != dtype and not (bits == 6 and values.dtype == np.uint8):
        values = _converted(constant, dtype)
    if bits >= 8:
        return values
    codes = constant._replace(values=values.view(np.uint8))
    return _pack(codes, _Integer(bits, 0, (1 << bits) - 1), "codes")


def encode(
    name: str, values: NDArray[Any], kind: str, declared: Sequence[int]
) -> tuple[list[int], stream.Segment]:
    """The shape and bytes to store. `declared` is the graph's shape, with -1 where it varies."""
    shape = list(values.shape)
    holds_pairs = kind == "FP4E2M1" and values.dtype == np.uint8
    if holds_pairs:
        shape[-1:] = [2 * math.prod(shape[-1:])]
    if -1 not in declared and math.prod(shape) != math.prod(declared):
        raise ValueError(
            f"constant {name!r} has {math.prod(shape)} values in the shape {shape}, "
            f"but the graph needs {math.prod(declared)} in the shape {list(declared)}"
        )
    if values.dtype.kind not in "biufV" or kind not in _INTEGERS.keys() | _FLOATS.keys():
        raise ValueError(f"constant {name!r} has dtype {values.dtype}, which {kind} cannot hold")
    if holds_pairs:
        return shape, values
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder())
    return shape, (_as_integers if kind in _INTEGERS else _as_floats)(_Constant(name, values, kind))
