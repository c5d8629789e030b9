"""How the elements of each ONNX type lie in raw_data and in the typed fields."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from lowerkit.onnx.protos import HIGHEST_RANK
from lowerkit.tensor import pack, to_numpy

TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")

_NARROW_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
_FLOAT_FIELDS = {"float_data": "<f4", "double_data": "<f8"}


@functools.cache
def numpy_type(data_type: int) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(helper.tensor_dtype_to_np_dtype(data_type))
    except KeyError:
        raise UnknownTypeError(f"{data_type!r} is not an ONNX data type") from None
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


def unpack(raw: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    fields = np.empty((len(raw), 8 // bits), np.uint8)
    for index in range(8 // bits):
        np.bitwise_and(raw >> index * bits, (1 << bits) - 1, out=fields[:, index])
    return fields.reshape(-1)


def typed_as_raw(tensor: TensorProto) -> bytes:
    """The content of the tensor's typed field, in the form of raw_data."""
    size = numpy_type(tensor.data_type).itemsize
    field = helper.tensor_dtype_to_field(tensor.data_type)
    values = getattr(tensor, field)
    if field in _FLOAT_FIELDS:
        return np.array(values, _FLOAT_FIELDS[field]).tobytes()
    wide = np.array(values, np.uint64 if field == "uint64_data" else np.int64)
    return wide.astype(f"<u{size}").tobytes()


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
    getattr(tensor, field).extend(np.frombuffer(tensor.raw_data, stored).tolist())
    tensor.ClearField("raw_data")
