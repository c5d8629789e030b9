"""Reads a model's structure, and notes where its weights are."""

import contextlib
import hashlib
import os
import re
import struct

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from lowerkit import _C
from lowerkit._weights import stream
from lowerkit.onnx._editor.storage import text, weights
from lowerkit.onnx._editor.storage.sources import SourceFile, find_data_file
from lowerkit.onnx._editor.storage.weights import Origin, Weight
from lowerkit.onnx._file import elements, protos

_PYTORCH = "it is a PyTorch checkpoint or another {}; export the model to ONNX first"
_LFS_START = b"version https://git-lfs"
_LFS = "is a Git LFS pointer; fetch the file with `git lfs pull`"
_OTHER_FILES = {
    rb"\Z": "it is empty",
    _LFS_START: f"it {_LFS}",
    rb"PK\x03\x04": _PYTORCH.format("zip archive"),
    rb"\x80[\x02-\x05]": _PYTORCH.format("pickle"),
    rb'(?s).{4}\0{4}\{"': "it is a safetensors file, which holds weights but no graph",
}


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


def _parse(origin: Origin, marker: bytes) -> ModelProto:
    size = origin.file.size
    with origin.file.opened() as descriptor:
        head = stream.join([stream.FileRange(descriptor, 0, min(size, 64))])
        for pattern, verdict in _OTHER_FILES.items():
            if re.match(pattern, head):
                raise ValueError(verdict)
        if origin.format == text.BINARY:
            model = _parse_binary(descriptor, size, marker)
        else:
            model = text.parse(stream.join([stream.FileRange(descriptor, 0, size)]), origin.format)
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
        origin.data_files[location] = find_data_file(origin.file.path, location)
    file = origin.data_files[location]
    offset, length = _count(tensor, entries, "offset"), _count(tensor, entries, "length")
    size = elements.raw_size(tensor.data_type, dims)
    if size is None:
        size = length or max(file.size - offset, 0)
    elif length not in (0, size):
        raise ValueError(f"{tensor.name!r} has {length:,} bytes, but its shape needs {size:,}")
    if offset + size > file.size:
        if stream.join([file.part(0, min(file.size, len(_LFS_START)))]) == _LFS_START:
            raise ValueError(f"the data file {location!r} {_LFS}")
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


def needs(path: str, data_path: str) -> bool:
    """Whether this is a binary model that loads, and that has weights in that file."""
    with contextlib.suppress(OSError, ValueError):
        file, real = SourceFile(path), os.path.realpath(data_path)
        with file.opened() as descriptor:
            skeleton = _C.onnx_scan(descriptor, file.size, bytes(16), weights.SMALLEST_WEIGHT)
        if os.fsencode(os.path.basename(data_path)) in skeleton:
            return any(os.path.realpath(f.path) == real for f in load(path)[1].data_files.values())
    return False


def load(path: str) -> tuple[ModelProto, Origin]:
    origin, marker = Origin(SourceFile(path), text.format_of(path)), os.urandom(16)
    try:
        model = _parse(origin, marker)
        _issue_tickets(origin, model, marker)
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        raise ValueError(f"cannot load {path!r}: {error}") from None
    origin.digest = digest_of(model.SerializeToString())
    return model, origin
