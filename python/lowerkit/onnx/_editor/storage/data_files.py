"""Lays out a data file, and keeps true what its weights' entries say about it."""

import functools
import hashlib
import re
import types
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from onnx import TensorProto

from lowerkit._weights import stream
from lowerkit.onnx._editor.storage.sources import SourceFile
from lowerkit.onnx._editor.storage.weights import Stored
from lowerkit.onnx._file import elements, skeleton

# onnxruntime can store a weight a second time, as its kernels want it. An entry whose key starts
# with `prepacked` then reads KEY|OFFSET;LENGTH;CHECKSUM|..., with offsets in the weight's file.
_PREPACKED = "prepacked"
_PACKED_RANGE = re.compile(r"(?<=\|)([0-9]{1,20});([0-9]{1,20})(?=;)")
# onnx defines it as the SHA-1 of the whole file. Any other value is taken to be about the weight.
_CHECKSUM = "checksum"


class Bulk(NamedTuple):
    """A large tensor, whose data is streamed to its file and not serialized by protobuf."""

    tensor: TensorProto  # in the copy that is being written
    stored: Stored | None
    raw: stream.Payload
    is_movable: bool

    @property
    def location(self) -> str | None:
        return self.stored.weight.location if self.stored else None


class _Note(NamedTuple):
    """A `checksum` or `prepacked` entry of a weight, and the data file that it is about."""

    key: str
    value: str
    file: SourceFile

    def ranges(self) -> list[tuple[SourceFile, int, int]]:
        found = _PACKED_RANGE.findall(self.value) if self.key != _CHECKSUM else []
        return [(self.file, int(offset), int(size)) for offset, size in found]

    def moved(self, places: dict[Hashable, skeleton.Placed]) -> str:
        offsets = (places[each].offset for each in self.ranges())
        return _PACKED_RANGE.sub(lambda old: f"{next(offsets)};{old[2]}", self.value)


def notes_of(bulk: Bulk) -> list[_Note]:
    """The weight's `checksum` and `prepacked` entries, or none if it has changed."""
    if not bulk.stored or not bulk.location or bulk.stored.is_changed:
        return []
    notes = [
        _Note(entry.key, entry.value, bulk.stored.weight.file)
        for entry in bulk.tensor.external_data[:]
        if isinstance(entry.key, str) and isinstance(entry.value, str)
        if entry.key == _CHECKSUM or entry.key.startswith(_PREPACKED)
    ]
    return [n for n in notes if all(start + size <= n.file.size for _, start, size in n.ranges())]


def _sha1(parts: Sequence[stream.Part]) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    stream.write(types.SimpleNamespace(write=digest.update), parts)
    return digest.hexdigest()


def lay_out(chosen: Sequence[Bulk], location: str) -> list[stream.Part]:
    """The content of a new file for these tensors. Those that shared their data still do."""
    notes = [notes_of(bulk) for bulk in chosen]
    payloads: dict[Hashable, stream.Payload] = {b.stored or id(b): b.raw for b in chosen}
    packed = sorted(
        {each for own in notes for note in own for each in note.ranges()},
        key=lambda each: (each[0].path, *each[1:]),
    )
    payloads |= {each: each[0].part(*each[1:]) for each in packed}
    places = dict(zip(payloads, skeleton.place_aligned(payloads.values()), strict=True))
    content = skeleton.padded(places.values())
    old_digest = functools.cache(lambda file: _sha1([file.part(0, file.size)]))
    new_digest = functools.cache(lambda: _sha1(content))

    def updated(note: _Note) -> str:
        if note.key != _CHECKSUM:
            return note.moved(places)
        is_of_file = len(note.value) == 40 and note.value.lower() == old_digest(note.file)
        return new_digest() if is_of_file else note.value

    for bulk, own in zip(chosen, notes, strict=True):
        for field in ("raw_data", "external_data", *elements.TYPED_FIELDS):
            bulk.tensor.ClearField(field)
        offset, payload = places[bulk.stored or id(bulk)]
        entries = [("location", location), ("offset", offset), ("length", payload.size)]
        for key, value in (*entries, *((note.key, updated(note)) for note in own)):
            bulk.tensor.external_data.add(key=key, value=str(value))
        bulk.tensor.data_location = TensorProto.EXTERNAL
    return content
