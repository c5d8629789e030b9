"""ONNX's text formats, which go through onnx and hold their weights in memory."""

import contextlib
import os
import re
import warnings

from onnx import ModelProto, TensorProto, serialization

from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._file import protos

BINARY = "protobuf"
# onnx's parser of its own text format recurses in C++, with no limit of its own.
DEEPEST_BRACKETS = 200


def format_of(path: str) -> str:
    extension = os.path.splitext(path)[1]
    return str(serialization.registry.get_format_from_file_extension(extension) or BINARY)


def _check_brackets(text: bytes) -> None:
    depth = 0
    for token in re.finditer(rb'"(?:[^"\\]|\\.)*+"?|#.*|([{(\[])|([})\]])', text):
        depth = max(depth + bool(token[1]) - bool(token[2]), 0)
        if depth > DEEPEST_BRACKETS:
            raise ValueError(f"brackets are nested more than {DEEPEST_BRACKETS} deep")


def parse(text: bytes, file_format: str) -> ModelProto:
    _check_brackets(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # that the format is experimental
            return serialization.registry.get(file_format).deserialize_proto(text, ModelProto())
    except Exception as error:  # each parser has types of its own
        detail = error.args[0] if len(error.args) == 1 else error
        words = detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
        raise ValueError(
            f"it is not valid {file_format}: {' '.join(words[:300].split())}"
        ) from None


def _numbers(model: ModelProto) -> list[object]:
    attributes = [a for node in protos.all_nodes(model) for a in node.attribute]
    attributes += (a for function in model.functions for a in function.attribute_proto)
    tensors = [
        tensor
        for tensor, _ in protos.all_tensors(model)
        if tensor.data_type != TensorProto.STRING and not weights.is_external(tensor)
    ]
    return [*(repr([a.f, *a.floats]) for a in attributes), *map(weights.raw_bytes, tensors)]


def render(model: ModelProto, file_format: str) -> bytes:
    text: bytes = serialization.registry.get(file_format).serialize_proto(model)
    # This one keeps six digits of a float, and leaves out the tensors of some types.
    if file_format == "onnxtxt":
        with contextlib.suppress(ValueError):
            if _numbers(parse(text, file_format)) == _numbers(model):
                return text
        raise ValueError(
            "onnx's own text format would lose some of this model's numbers; "
            "save it as .onnx, .json or .textproto"
        )
    return text
