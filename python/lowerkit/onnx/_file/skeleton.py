"""Lets a host write a model with stubs for weights, and then writes it with the real ones."""

import os
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowerkit import _C
from lowerkit._weights import stream
from lowerkit._weights.progress import progress_bar
from lowerkit.errors import ModelTooLargeError
from lowerkit.onnx._file.destination import data_file_name, open_destination

# Protobuf cannot parse a longer message.
LARGEST_MODEL = 2**31 - 1

# Shape inference reads the sizes of a Split, and cannot do so from a data file. A list of integers
# up to this long may be such sizes.
MOST_SIZES = 1 << 16

# A tensor can be memory-mapped from a page boundary. Windows maps from multiples of 64 KiB, which
# is worth its padding only for a large tensor.
_PAGE, _LARGE_PAGE, _LARGE_TENSOR = 4096, 65536, 1 << 20


class Placed(NamedTuple):
    """A payload's place in a data file."""

    offset: int
    payload: stream.Payload


def place_aligned(payloads: Iterable[stream.Payload]) -> list[Placed]:
    placed, end = [], 0
    for payload in payloads:
        offset = end + -end % (_LARGE_PAGE if payload.size >= _LARGE_TENSOR else _PAGE)
        placed.append(Placed(offset, payload))
        end = offset + payload.size
    return placed


def padded(data: Iterable[Placed]) -> list[stream.Part]:
    """A data file's content: the payloads in order, with zeros between them."""
    parts: list[stream.Part] = []
    end = 0
    for offset, payload in data:
        parts += bytes(offset - end), payload
        end = offset + payload.size
    return parts


def size_in_one_file(model: Sequence[stream.Part], advice: str) -> int:
    if (size := stream.size_of(model)) > LARGEST_MODEL:
        raise ModelTooLargeError(
            f"the model takes {size:,} bytes, and one ONNX file holds 2 GiB at most; {advice}"
        )
    return size


def write_embedded(destination: str | stream.Writable, model: Sequence[stream.Part]) -> None:
    advice = "give a file path, so that the weights can go to a data file beside it"
    size = size_in_one_file(model, advice)
    if isinstance(destination, str):
        with open_destination(destination) as place:
            place.write(model)
        return
    with progress_bar("model", size) as progress:
        stream.write(destination, model, progress)


class Stubs:
    """The weights that one skeleton leaves out."""

    def __init__(self) -> None:
        # Random, so that no tensor of the model can pass for a stub.
        self._marker = os.urandom(16)
        self._forms: list[tuple[bytes | None, int]] = []
        self.payloads: list[stream.Payload] = []

    def add(
        self, payload: stream.Payload, dims: Sequence[int] | None = None, field: int = 0
    ) -> bytes:
        """The raw data of a stub for this payload.

        `dims` will replace the stub's own. `field` takes the payload, in place of raw_data.
        """
        self._forms.append((None if dims is None else struct.pack(f"={len(dims)}q", *dims), field))
        self.payloads.append(payload)
        return self._marker + struct.pack("<Q8x", len(self.payloads) - 1)

    def _splice(
        self, skeleton: bytes, location: bytes | None, offsets: dict[int, int]
    ) -> tuple[bytes, list[tuple[int, int]]]:
        fills = tuple(
            (dims, self.payloads[index].size, location, offsets.get(index, 0), field)
            for index, (dims, field) in enumerate(self._forms)
        )
        return _C.onnx_splice(skeleton, self._marker, fills)

    def embed(self, skeleton: bytes) -> list[stream.Part]:
        """The model with each weight in place of its stub."""
        return stream.fill_holes(*self._splice(skeleton, None, {}), self.payloads)

    def write(self, skeleton: bytes, destination: str | stream.Writable) -> None:
        """Write one file if the model fits in one, and otherwise a data file beside it too."""
        around, holes = self._splice(skeleton, None, {})
        model = stream.fill_holes(around, holes, self.payloads)
        if stream.size_of(model) <= LARGEST_MODEL or not isinstance(destination, str):
            write_embedded(destination, model)
            return
        used = list(dict.fromkeys(index for _, index in holes))
        data = place_aligned(self.payloads[index] for index in used)
        offsets = {index: placed.offset for index, placed in zip(used, data, strict=True)}
        name = data_file_name(destination)

        def outside(prefix: str) -> list[stream.Part]:
            return [self._splice(skeleton, os.fsencode(prefix + name), offsets)[0]]

        with open_destination(destination) as place:
            place.write(outside(""), {name: padded(data)}, outside)
