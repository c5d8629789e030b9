"""Output as a list of segments, which C writes out without first joining them."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from lowerkit import _C
from lowerkit.settings import get_num_threads


class Packed(NamedTuple):
    """Integers from `low` to `high`, each plus `bias`, in fields of `bits` bits."""

    array: NDArray[Any]
    bits: int
    low: int
    high: int
    bias: int = 0


class FileRange(NamedTuple):
    descriptor: int
    offset: int
    size: int


# An array stands for its items in C order, whatever its strides.
Segment: TypeAlias = bytes | memoryview | NDArray[Any] | Packed | FileRange


class Payload(NamedTuple):
    """Bytes whose number is known now, and that are fetched only as they are written."""

    name: str
    size: int
    fetch: Callable[[], Iterable[Segment]]


Part: TypeAlias = Segment | Payload


class Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


def size_of(parts: Iterable[Part]) -> int:
    return sum(p.size if isinstance(p, Payload) else _C.segment_size(p) for p in parts)


def _fetched(payload: Payload) -> Iterator[Segment]:
    size = 0
    for segment in payload.fetch():
        size += _C.segment_size(segment)
        yield segment
    if size != payload.size:
        raise ValueError(f"{payload.name!r} gave {size} bytes, but its shape needs {payload.size}")


def _segments(parts: Iterable[Part]) -> Iterator[Segment]:
    for part in parts:
        if isinstance(part, Payload):
            yield from _fetched(part)
        else:
            yield part


def fill_holes(
    around: bytes, holes: Iterable[tuple[int, int]], fillings: Sequence[Part]
) -> list[Part]:
    """The bytes `around`, with fillings[index] put in at each (offset, index)."""
    view = memoryview(around)
    parts: list[Part] = []
    start = 0
    for offset, index in holes:
        parts += view[start:offset], fillings[index]
        start = offset
    return [*parts, view[start:]]


def _write_all(target: Writable) -> Callable[[bytes], object]:
    if not isinstance(target, io.RawIOBase):
        return target.write

    def write_all(data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            taken = target.write(rest)
            if not taken:
                raise BlockingIOError("the unbuffered file takes no more data")
            rest = rest[taken:]

    return write_all


def write(
    target: int | Writable, parts: Iterable[Part], progress: Callable[[int], object] | None = None
) -> int:
    """Write to a file descriptor or a file-like object. Returns the number of bytes."""
    sink = target if isinstance(target, int) else _write_all(target)
    return _C.write(sink, _segments(parts), progress, get_num_threads())


def join(parts: Sequence[Part]) -> bytes:
    return _C.join(_segments(parts), size_of(parts), get_num_threads())
