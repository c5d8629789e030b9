"""Finds the weights that may be equal, from a few values of each."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAMPLE_SIZE = 32


def sample(array: NDArray[Any]) -> Hashable:
    """Equal for arrays of one shape and type whose values are equal, or whose bits are."""
    # An irrational step does not fall into the rhythm of any shape.
    spots = (np.arange(min(array.size, _SAMPLE_SIZE)) * 0.6180339887 % 1 * array.size).astype(int)
    values = array.flat[spots]
    with np.errstate(invalid="ignore"):
        values[values == 0] = 0  # -0.0 equals 0.0
    return values.tobytes()
