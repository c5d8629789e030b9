"""Which data files a model names."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, serialization

from lowerkit import _C
from lowerkit.onnx._file import formats, protos

_SMALLEST_SKIPPED = 256
_LARGEST_TEXT = 1 << 31
# `ir_version`, and the tag of a field that may follow it. A scan of any other file could take much
# of it for one field, and read that into memory.
_USUAL_START = re.compile(rb"\x08[\0-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")
_MODEL_NAME = re.compile(r"\.onnx(?!.*data)", re.IGNORECASE)


def _entries(model: ModelProto) -> Iterator[Any]:
    for tensor, _ in protos.all_tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            for entry in tensor.external_data:
                if entry.key == "location" and isinstance(entry.value, str):
                    yield entry


def _model_with_data(path: str) -> ModelProto | None:
    """Reads the file if its content, whatever its name, may be a model with data files."""
    with open(path, "rb") as file:
        head, size = file.read(formats.HEAD_BYTES), os.fstat(file.fileno()).st_size
        if size <= _LARGEST_TEXT and formats.may_be_text(head):
            if b"location" in (content := head + file.read()):
                for file_format in formats.TEXT_FORMATS:
                    with contextlib.suppress(ValueError):
                        return formats.parse(content, file_format)
        elif _USUAL_START.match(head) or _MODEL_NAME.search(os.path.basename(path)):
            skeleton = _C.onnx_scan(file.fileno(), size, bytes(16), _SMALLEST_SKIPPED)
            if b"location" in skeleton:
                return ModelProto.FromString(skeleton)
    return None


def locations_in(path: str) -> set[str]:
    """The data files that a model file names; none if it is no model or cannot be read."""
    with contextlib.suppress(PermissionError, FileNotFoundError, ValueError, DecodeError):
        if os.path.isfile(path) and (model := _model_with_data(path)) is not None:
            return {os.path.normpath(entry.value) for entry in _entries(model)}
    return set()


def relocated(
    serialized: bytes, names: Collection[str], prefix: str, file_format: str = formats.BINARY
) -> bytes:
    """The model with a prefix before each of these locations."""
    is_binary = file_format == formats.BINARY
    model = (
        ModelProto.FromString(serialized) if is_binary else formats.parse(serialized, file_format)
    )
    for entry in _entries(model):
        if (name := os.path.normpath(entry.value)) in names:
            entry.value = prefix + name
    return bytes(serialization.registry.get(file_format).serialize_proto(model))
