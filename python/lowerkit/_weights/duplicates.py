"""Finds the weights that may be equal, from a few values of each."""

import hashlib
import operator
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAMPLE_SIZE = 32
_CHUNK_BYTES = 1 << 16


def spots(size: int) -> NDArray[np.int64]:
    """Where to take samples. They step by the golden ratio, to line up with no shape's rows."""
    return (np.arange(min(size, _SAMPLE_SIZE)) * 0.6180339887 % 1 * size).astype(np.int64)


def sample(array: NDArray[Any]) -> Hashable:
    """A few of the array's values, as a key. Arrays with equal values or bits have equal keys."""
    values = np.asarray(array.flat[spots(array.size)])
    with np.errstate(invalid="ignore"):
        values[values == 0] = 0  # -0.0 equals 0.0
    return values.tobytes()


def _chunks(array: NDArray[Any]) -> Iterator[bytes]:
    """The array's bytes in C order, in pieces whose size depends on its shape alone."""
    if array.nbytes <= _CHUNK_BYTES or array.ndim == 0:
        yield array.tobytes()
    elif (rows := _CHUNK_BYTES // (array.nbytes // len(array))) > 0:
        yield from (array[start : start + rows].tobytes() for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _chunks(row)


class Labels:
    """Gives two arrays the same label just when their shapes, types and bits are the same."""

    def __init__(self) -> None:
        self._first_by_sample: dict[Hashable, NDArray[Any]] = {}

    def of(self, array: NDArray[Any]) -> Hashable:
        label = array.shape, array.dtype, sample(array)
        first = self._first_by_sample.setdefault(label, array)
        if first is array or all(map(operator.eq, _chunks(first), _chunks(array))):
            return label
        # Comparing with every array of this sample would take quadratic time.
        digest = hashlib.sha256()
        for chunk in _chunks(array):
            digest.update(chunk)
        return label, digest.digest()
