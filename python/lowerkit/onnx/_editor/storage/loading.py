"""Reads a model's structure, and notes where its weights are."""

import contextlib
import hashlib
import os
import struct
from collections.abc import Iterator

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from lowerkit import _C
from lowerkit._weights import stream
from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._editor.storage.sources import SourceFile
from lowerkit.onnx._editor.storage.weights import Origin, Weight
from lowerkit.onnx._file import elements, formats, protos
from lowerkit.onnx._file.destination import find_data_file


def digest_of(serialized: bytes) -> bytes:
    return hashlib.sha256(serialized).digest()


def _parse_binary(descriptor: int, size: int, marker: bytes) -> ModelProto:
    try:
        skeleton = _C.onnx_scan(descriptor, size, marker, weights.SMALLEST_WEIGHT)
        return ModelProto.FromString(skeleton)
    except ValueError as error:
        if "at byte" not in str(error):
            raise
        raise ValueError(f"it is truncated, damaged or not ONNX: {error}") from None
    except DecodeError:
        raise ValueError("it is damaged, not ONNX, or nested more than 100 messages deep") from None


def head_of(file: SourceFile) -> bytes:
    return stream.join([file.part(0, min(file.size, formats.HEAD_BYTES))])


def _why_not_binary(path: str, head: bytes) -> str | None:
    if formats.may_be_text(head):
        return "it is text; give it the extension of its format: .json, .textproto or .onnxtxt"
    if not head.startswith(formats.BINARY_START) and (named := formats.other_format_named(path)):
        return f"it is not ONNX; by its name it is {named}"
    return None


def _parse(origin: Origin, marker: bytes) -> ModelProto:
    file, head = origin.file, head_of(origin.file)
    if not head:
        raise ValueError("it is empty")
    if other := formats.other_format_in(head):
        raise ValueError(f"it is {other}")
    if head.startswith(formats.BINARY_START):
        origin.format = formats.BINARY
    if origin.format != formats.BINARY:
        model = formats.parse(stream.join([file.part(0, file.size)]), origin.format)
    elif cause := _why_not_binary(file.path, head):
        raise ValueError(cause)
    else:
        with file.opened() as descriptor:
            model = _parse_binary(descriptor, file.size, marker)
    if not model.HasField("graph"):
        raise ValueError("it is truncated or not ONNX: it has no graph")
    if model.ir_version >= 3 and not model.opset_import:
        raise ValueError("it is truncated or incomplete: it imports no opset")
    return model


def _count(tensor: TensorProto, entries: dict[str, str], key: str) -> int:
    text = entries.get(key) or "0"
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise ValueError(f"the {key} of {tensor.name!r} is {text[:40]!r}, not a count of bytes")
    return int(text)


def _external_weight(origin: Origin, tensor: TensorProto) -> Weight:
    entries = {entry.key: entry.value for entry in tensor.external_data[:]}
    location, dims = entries.get("location", ""), tuple(tensor.dims[:])
    if weights.is_ticket(location):
        raise ValueError("it was saved without its weights; save with DynamoOnnxHelper.save")
    if location not in origin.data_files:
        origin.data_files[location] = SourceFile(find_data_file(origin.file.path, location))
    file = origin.data_files[location]
    offset, length = _count(tensor, entries, "offset"), _count(tensor, entries, "length")
    size = elements.raw_size(tensor.data_type, dims)
    if size is None:
        size = length or max(file.size - offset, 0)
    elif length not in (0, size):
        raise ValueError(f"{tensor.name!r} has {length:,} bytes, but its shape needs {size:,}")
    if offset + size > file.size:
        if other := formats.other_format_in(head_of(file)):
            raise ValueError(f"the data file {location!r} is too short, and seems to be {other}")
        raise ValueError(
            f"the data file {location!r} is too short: it has {file.size:,} bytes, "
            f"and {tensor.name!r} ends at {offset + size:,}"
        )
    return Weight(file, offset, size, tensor.data_type, dims, location=location)


def _issue_tickets(origin: Origin, model: ModelProto, marker: bytes) -> None:
    for tensor, _ in protos.all_tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            ticket = origin.issue(_external_weight(origin, tensor))
            weights.location_entry(tensor).value = ticket
            for field in ("raw_data", *elements.TYPED_FIELDS):
                tensor.ClearField(field)
        elif (stub := tensor.raw_data).startswith(marker):
            number, offset, size = struct.unpack_from("<3Q", stub, len(marker))
            place = origin.file, offset, size, tensor.data_type, tuple(tensor.dims[:]), number
            weight = Weight(*place, states_default_location=tensor.HasField("data_location"))
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=origin.issue(weight))


@contextlib.contextmanager
def _loading(path: str) -> Iterator[tuple[Origin, bytes]]:
    origin = Origin(SourceFile(path), formats.format_of(path))
    try:
        yield origin, os.urandom(16)
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        raise ValueError(f"cannot load {path!r}: {error}") from None


def load_structure(path: str) -> ModelProto:
    """A model whose weights cannot be read. Its data files are not looked at."""
    with _loading(path) as (origin, marker):
        return _parse(origin, marker)


def load(path: str) -> tuple[ModelProto, Origin]:
    with _loading(path) as (origin, marker):
        model = _parse(origin, marker)
        _issue_tickets(origin, model, marker)
    origin.digest = digest_of(model.SerializeToString())
    return model, origin
