"""Permutes a tensor that lies in a file, in bounded memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowerkit._weights import stream, workspace
from lowerkit.onnx._file import elements

# The most of a tensor that is in memory at once. About three such pieces are alive at a time.
PIECE_BYTES = 12 << 20
_CACHED_BYTES = 1 << 19

Box = tuple[range, ...]


class FileTensor(NamedTuple):
    descriptor: int
    offset: int
    data_type: int
    dims: Sequence[int]

    def read(self, box: Box) -> NDArray[Any]:
        """The elements of a box that is one run of the file."""
        first = 0
        for axis, extent in zip(box, self.dims, strict=True):
            first = first * extent + axis.start
        shape = [len(axis) for axis in box]
        count, bits = math.prod(shape), elements.bits_of(self.data_type)
        skipped = first % elements.group_size(bits)
        start, end = (first - skipped) * bits // 8, ((first + count) * bits + 7) // 8
        raw = _read(self.descriptor, self.offset + start, end - start)
        if bits < 8:
            raw = elements.unpack(raw, bits)[skipped:][:count]
        return raw.view(elements.carrier(self.data_type)).reshape(shape)

    def pieces(self) -> Iterator[NDArray[Any]]:
        """The elements in their order, in pieces that stay in the processor's cache."""
        count, room = math.prod(self.dims), _CACHED_BYTES * 8 // elements.bits_of(self.data_type)
        flat = self._replace(dims=[count])
        return (flat.read(box) for box in _runs([count], room))


def _read(descriptor: int, offset: int, size: int) -> NDArray[np.uint8]:
    return np.frombuffer(stream.join([stream.FileRange(descriptor, offset, size)]), np.uint8)


def _runs(dims: Sequence[int], room: int) -> list[Box]:
    """Boxes of at most `room` elements that follow each other in C order."""
    steps = []
    for extent in reversed(dims):
        steps.append(max(min(extent, room), 1))
        room //= extent
    cuts = (
        [range(start, min(start + step, extent)) for start in range(0, extent, step)]
        for extent, step in zip(dims, reversed(steps), strict=True)
    )
    return list(itertools.product(*cuts))


def _overlap(box: Box, other: Box) -> tuple[slice, ...]:
    """The part of `box` that is also in `other`, counted from the corner of `box`."""
    return tuple(
        slice(max(b.start - a.start, 0), max(b.stop - a.start, 0))
        for a, b in zip(box, other, strict=True)
    )


def _through_scratch(
    tensor: FileTensor, perm: Sequence[int], room: int, scratch: IO[bytes]
) -> Iterator[NDArray[Any]]:
    """Yields the transpose in runs, after sorting the source's pieces into a scratch file.

    Each run of the result needs a little of every run of the source. The scratch file makes that
    two passes over the data, and not one for each run.
    """
    bands = _runs([tensor.dims[axis] for axis in perm], room)
    slabs, positions = [], []
    end = 0
    for box in _runs(tensor.dims, room):
        slabs.append(tuple(box[axis] for axis in perm))
        positions.append(end)
        slab = tensor.read(box).transpose(perm)
        end += stream.write(scratch.fileno(), [slab[_overlap(slabs[-1], band)] for band in bands])
        del slab
    buffer = np.empty(room, elements.carrier(tensor.data_type))
    for band in bands:
        shape = [len(axis) for axis in band]
        result = buffer[: math.prod(shape)].reshape(shape)
        for index, box in enumerate(slabs):
            if (piece := result[_overlap(band, box)]).size:
                raw = _read(scratch.fileno(), positions[index], piece.nbytes)
                piece[...] = raw.view(piece.dtype).reshape(piece.shape)
                positions[index] += piece.nbytes
        yield result


def _arrays(tensor: FileTensor, perm: Sequence[int]) -> Iterator[NDArray[Any]]:
    room = PIECE_BYTES // elements.carrier(tensor.data_type).itemsize
    if elements.bits_of(tensor.data_type) < 8:
        room //= 2  # unpacking and packing make copies of their own
    if math.prod(tensor.dims) <= room:
        yield tensor.read(tuple(map(range, tensor.dims))).transpose(perm)
        return
    size = math.prod(tensor.dims) * elements.carrier(tensor.data_type).itemsize
    with workspace.scratch_file(size) as scratch:
        yield from _through_scratch(tensor, perm, room, scratch)


def permuted(tensor: FileTensor, perm: Sequence[int]) -> Iterator[stream.Segment]:
    """The raw_data of the transpose. Each segment is valid until the next one is asked for."""
    bits = elements.bits_of(tensor.data_type)
    if bits >= 8:
        yield from _arrays(tensor, perm)
        return
    rest: NDArray[Any] = np.empty(0, np.uint8)
    for array in _arrays(tensor, perm):
        fields = np.concatenate([rest, array.reshape(-1)])
        whole = len(fields) - len(fields) % elements.group_size(bits)
        yield stream.Packed(fields[:whole], bits, 0, (1 << bits) - 1)
        rest = fields[whole:].copy()
    yield stream.Packed(rest, bits, 0, (1 << bits) - 1)
