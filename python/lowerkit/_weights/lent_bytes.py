"""Stands for `bytes` where a host keeps a weight, without a copy of it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowerkit import _C


class LentBytes(_C.Lender):
    """The items of a C-contiguous array that never changes.

    It passes for `bytes` in `isinstance`, and has their buffer. Its other methods make a copy.
    """

    def __init__(self, array: NDArray[Any]) -> None:
        self.memory = array.reshape(-1).view(np.uint8).data.toreadonly()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return bytes

    def __len__(self) -> int:
        return len(self.memory)

    def __getitem__(self, index: Any) -> Any:
        return bytes(self.memory[index]) if isinstance(index, slice) else self.memory[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.memory)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, bytes | bytearray | memoryview):
            return NotImplemented
        ours, theirs = self.memory, memoryview(other).cast("B")
        step = 1 << 20  # memoryviews compare byte by byte
        starts = range(0, len(ours), step)
        return len(ours) == len(theirs) and all(
            bytes(ours[at : at + step]) == bytes(theirs[at : at + step]) for at in starts
        )

    def __hash__(self) -> int:
        return hash(bytes(self.memory))

    def __add__(self, other: bytes) -> bytes:
        return bytes(self.memory) + other

    def __contains__(self, part: Any) -> bool:
        return part in bytes(self.memory)

    def __repr__(self) -> str:
        return repr(bytes(self.memory))

    def __getattr__(self, name: str) -> Any:
        getattr(bytes, name)  # so that a missing one costs no copy
        return getattr(bytes(self.memory), name)

    def __deepcopy__(self, memo: object) -> "LentBytes":
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return bytes, (bytes(self.memory),)
