"""Finds how large a constant's values are, without holding them in memory."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto

from lowerkit._weights.tensor import to_numpy
from lowerkit.onnx._editor.storage import weights

# A finite value from here on is a type's lowest or highest float, as masks and clips use them.
_LIMIT = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)


class Range(NamedTuple):
    extreme: float  # the value furthest from 0, apart from limits, infinities and NaN
    has_limit: bool


def range_of(tensor: TensorProto) -> Range:
    extreme, has_limit = 0.0, False
    for piece in weights.pieces_of(tensor):
        with np.errstate(over="ignore"):
            values = to_numpy(piece, dtype=np.float32)
        ends = float(values.min(initial=0)), float(values.max(initial=0))
        if not -_LIMIT < ends[0] <= ends[1] < _LIMIT:
            finite = values[np.isfinite(values)]
            ordinary = finite[np.abs(finite) < _LIMIT]
            has_limit |= ordinary.size < finite.size
            ends = float(ordinary.min(initial=0)), float(ordinary.max(initial=0))
        extreme = max(extreme, *ends, key=abs)
    return Range(extreme, has_limit)


def least_size_in(tensor: TensorProto) -> float:
    """The smallest absolute value that is not 0."""
    sizes = (np.abs(piece.astype(np.float64)) for piece in weights.pieces_of(tensor))
    return min((float(each[each > 0].min(initial=np.inf)) for each in sizes), default=np.inf)
