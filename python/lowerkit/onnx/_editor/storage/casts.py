"""Casts arrays between the float types that a model can be converted to."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lowerkit._weights.tensor import to_numpy
from lowerkit.onnx._file import elements


class Cast(NamedTuple):
    data_type: int
    # Whether a finite value past the type's range becomes its lowest or highest, not an infinity.
    saturates: bool = False

    def __str__(self) -> str:
        return f"{self.data_type}{'s' * self.saturates}"

    @classmethod
    def parse(cls, text: str) -> "Cast":
        return cls(int(text.removesuffix("s")), text.endswith("s"))

    def apply(self, array: NDArray[Any]) -> NDArray[Any]:
        """Gives a C-contiguous array, so a transposed view is permuted in the same pass."""
        dtype = elements.numpy_type(self.data_type)
        if array.dtype != np.float32:
            array = to_numpy(array, dtype=np.float32)
        if self.saturates:
            highest = np.float32(ml_dtypes.finfo(dtype).max)
            array = np.where(np.isinf(array), array, np.clip(array, -highest, highest))
        return to_numpy(array, dtype=dtype)
