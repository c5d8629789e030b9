"""How the elements of each ONNX type lie in raw_data and in the typed fields."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from lowerkit._weights.tensor import pack, to_numpy
from lowerkit.onnx._file.protos import HIGHEST_RANK

TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")

_NARROW_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
_NARROW_BITS |= {"FLOAT6E2M3": 6, "FLOAT6E3M2": 6}  # from onnx 1.24
# Before onnx 1.19, its own table gives each of these a wider type of NumPy's.
_ML_DTYPES = {
    "BFLOAT16": ml_dtypes.bfloat16,
    "FLOAT8E4M3FN": ml_dtypes.float8_e4m3fn,
    "FLOAT8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "FLOAT8E5M2": ml_dtypes.float8_e5m2,
    "FLOAT8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "FLOAT4E2M1": ml_dtypes.float4_e2m1fn,
    "INT4": ml_dtypes.int4,
    "UINT4": ml_dtypes.uint4,
}
_FLOAT_FIELDS = {"float_data": "<f4", "double_data": "<f8"}


@functools.cache
def numpy_type(data_type: int) -> np.dtype[Any]:
    try:
        listed = helper.tensor_dtype_to_np_dtype(data_type)
    except KeyError:
        raise UnknownTypeError(f"{data_type!r} is not an ONNX data type") from None
    dtype: np.dtype[Any] = np.dtype(_ML_DTYPES.get(TensorProto.DataType.Name(data_type), listed))
    return dtype


class UnknownTypeError(KeyError, ValueError):
    __str__ = ValueError.__str__


@functools.cache
def bits_of(data_type: int) -> int:
    size = numpy_type(data_type).itemsize
    return _NARROW_BITS.get(TensorProto.DataType.Name(data_type), 8 * size)


def raw_size(data_type: int, dims: Sequence[int]) -> int | None:
    """The bytes of raw_data. None for strings, types that onnx does not know, and bad shapes."""
    if data_type == TensorProto.STRING or len(dims) > HIGHEST_RANK or min(dims, default=0) < 0:
        return None
    try:
        return (math.prod(dims) * bits_of(data_type) + 7) // 8
    except UnknownTypeError:
        return None


def carrier(data_type: int) -> np.dtype[Any]:
    """A type that moves one unpacked element, whatever its meaning."""
    size = numpy_type(data_type).itemsize
    return np.dtype(f"u{size}" if size <= 8 else "c16")


def group_size(bits: int) -> int:
    """The fewest elements that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


def unpack(raw: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    count = group_size(bits)
    width = count * bits // 8
    groups = (np.pad(raw, (0, -len(raw) % width)) if width > 1 else raw).reshape(-1, width)
    fields = np.empty((len(groups), count), np.uint8)
    for index in range(count):
        byte, shift = divmod(index * bits, 8)
        field = groups[:, byte] >> shift
        if shift + bits > 8:
            field |= groups[:, byte + 1] << 8 - shift
        np.bitwise_and(field, (1 << bits) - 1, out=fields[:, index])
    return fields.reshape(-1)


def _is_unpacked_when_typed(data_type: int) -> bool:
    """Whether an entry of int32_data holds one element. For 2 and 4 bits it holds a byte."""
    return bits_of(data_type) == 6


def typed_entries(tensor: TensorProto) -> bytes:
    """The entries of the tensor's typed field, each in the width of the type."""
    size = numpy_type(tensor.data_type).itemsize
    field = helper.tensor_dtype_to_field(tensor.data_type)
    values = getattr(tensor, field)
    if field in _FLOAT_FIELDS:
        return np.array(values, _FLOAT_FIELDS[field]).tobytes()
    wide = np.array(values, np.uint64 if field == "uint64_data" else np.int64)
    return wide.astype(f"<u{size}").tobytes()


def entries_as_raw(pieces: Iterable[bytes], data_type: int) -> Iterator[bytes]:
    """Turns the pieces of `typed_entries` into those of raw_data."""
    if not _is_unpacked_when_typed(data_type):
        yield from pieces
        return
    rest = b""
    for piece in pieces:
        codes = rest + piece
        whole = len(codes) - len(codes) % group_size(6)
        rest = codes[whole:]
        yield pack(np.frombuffer(codes, np.uint8)[:whole] & 63, 6)
    yield pack(np.frombuffer(rest, np.uint8) & 63, 6)


def typed_as_raw(tensor: TensorProto) -> bytes:
    """The content of the tensor's typed field, in the form of raw_data."""
    return b"".join(entries_as_raw([typed_entries(tensor)], tensor.data_type))


def from_raw(raw: bytes, tensor: TensorProto) -> NDArray[Any]:
    dims = tensor.dims[:]
    if len(raw) != raw_size(tensor.data_type, dims):
        raise ValueError(f"the {len(raw):,} bytes of {tensor.name!r} do not fit its shape {dims}")
    array = np.frombuffer(raw, np.uint8)
    if (bits := bits_of(tensor.data_type)) < 8:
        array = unpack(array, bits)[: math.prod(dims)]
    return array.view(numpy_type(tensor.data_type).newbyteorder("<")).reshape(dims)


def store(array: NDArray[Any], tensor: TensorProto) -> None:
    """Make an array of the tensor's own type its data, in place of any that it has."""
    for field in (*TYPED_FIELDS, "string_data"):
        tensor.ClearField(field)
    if tensor.data_type == TensorProto.STRING:
        tensor.string_data.extend(array.flat)
    elif (bits := bits_of(tensor.data_type)) < 8:
        tensor.raw_data = pack(array.view(np.uint8) & (1 << bits) - 1, bits)
    else:
        tensor.raw_data = to_numpy(array, dtype=array.dtype.newbyteorder("<")).tobytes()


def move_to_typed_field(tensor: TensorProto) -> None:
    field, dtype = helper.tensor_dtype_to_field(tensor.data_type), numpy_type(tensor.data_type)
    stored = _FLOAT_FIELDS.get(field) or f"<{'i' if dtype.kind == 'i' else 'u'}{dtype.itemsize}"
    entries = np.frombuffer(tensor.raw_data, stored)
    if _is_unpacked_when_typed(tensor.data_type):
        entries = unpack(entries, 6)[: math.prod(tensor.dims)]
    getattr(tensor, field).extend(entries.tolist())
    tensor.ClearField("raw_data")
