"""Reads a blob as PyTorch's NNAPI loader does, and refuses what the loader would."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowerkit.nnapi import _codes
from lowerkit.nnapi._codes import NNAPI_OperandCode, OperandValueSourceType
from lowerkit.nnapi._errors import require

SCALARS = {
    NNAPI_OperandCode.FLOAT32: np.float32,
    NNAPI_OperandCode.INT32: np.int32,
    NNAPI_OperandCode.BOOL: np.bool_,
}
TENSORS = {
    _codes.FLOAT: np.float32,
    _codes.INT: np.int32,
    _codes.QUANT8: np.uint8,
    _codes.QUANT16_SYMM: np.int16,
    _codes.QUANT16_ASYMM: np.uint16,
}
_COUNT_LIMIT = 1 << 24


class Operand(NamedTuple):
    type: int
    shape: tuple[int, ...]  # as NNAPI sees it; 0 is a size that is not filled in yet
    scale: float
    zero_point: int


class Operation(NamedTuple):
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Model(NamedTuple):
    operands: list[Operand]
    values: dict[int, NDArray[Any]]
    operations: list[Operation]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class _Reader:
    def __init__(self, blob: bytes) -> None:
        self._blob, self._offset = blob, 0

    def take(self, size: int) -> bytes:
        start = self._offset
        require(0 <= size <= len(self._blob) - start, "the blob ends early")
        self._offset += size + -size % 4
        return self._blob[start : start + size]

    def records(self, layout: str, count: int) -> list[tuple[Any, ...]]:
        return list(struct.iter_unpack(layout, self.take(count * struct.calcsize(layout))))

    def words(self, count: int) -> tuple[int, ...]:
        return tuple(word for (word,) in self.records("i", count))


def _payload(source: int, data: bytes, buffers: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    if source == OperandValueSourceType.IMMEDIATE:
        return np.frombuffer(data, np.uint8)
    require(source == OperandValueSourceType.NUMBERED_BUFFER, f"a value has the source {source}")
    require(len(data) == 12, "a reference to a weight must take 12 bytes")
    number, offset, size = struct.unpack("3I", data)
    require(number < len(buffers), f"weight {number} is missing")
    require(offset + size <= buffers[number].size, f"a value lies outside weight {number}")
    part: NDArray[np.uint8] = buffers[number][offset : offset + size]
    return part


def _value(index: int, operand: Operand, payload: NDArray[np.uint8]) -> NDArray[Any]:
    dtype = np.dtype((SCALARS | TENSORS)[operand.type])
    needed = math.prod(operand.shape) * dtype.itemsize
    require(
        0 < needed == payload.size,
        f"operand {index} of shape {operand.shape} has a value of {payload.size} bytes",
    )
    return payload.view(dtype).reshape(operand.shape)


def decode(blob: bytes, buffers: Sequence[NDArray[np.uint8]]) -> Model:
    reader = _Reader(blob)
    version, *counts = reader.words(6)
    require(version == 1, f"the blob has version {version}, not 1")
    require(all(0 <= count < _COUNT_LIMIT for count in counts), "a count is outside 0 to 2^24")
    forms = reader.records("iifi", counts[0])
    sources = reader.records("iii", counts[1])
    heads = reader.records("iii", counts[2])

    operands = [Operand(kind, reader.words(rank), *grid) for kind, rank, *grid in forms]
    for index, operand in enumerate(operands):
        kind = _codes.OPERAND_NAMES.get(operand.type, operand.type)
        require(operand.type in SCALARS | TENSORS, f"operand {index} has the type {kind}")
        require(min(operand.shape, default=0) >= 0, f"operand {index} has a negative size")
        require(len(operand.shape) <= 32, f"operand {index} has rank {len(operand.shape)}")

    def checked(indices: tuple[int, ...]) -> tuple[int, ...]:
        require(all(0 <= index < len(operands) for index in indices), "an operand does not exist")
        return indices

    values = {}
    for index, source, size in sources:
        checked((index,))
        values[index] = _value(index, operands[index], _payload(source, reader.take(size), buffers))
    operations = [
        Operation(
            _codes.OPERATION_NAMES.get(code, f"operation {code}"),
            checked(reader.words(inputs)),
            checked(reader.words(outputs)),
        )
        for code, inputs, outputs in heads
    ]
    inputs, outputs = checked(reader.words(counts[3])), checked(reader.words(counts[4]))
    return Model(operands, values, operations, inputs, outputs)
