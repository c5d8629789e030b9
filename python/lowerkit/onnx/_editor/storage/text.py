"""Writes ONNX's text formats, which go through onnx and hold their weights in memory."""

import contextlib

from onnx import ModelProto, TensorProto, serialization

from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._file import formats, protos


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
            if _numbers(formats.parse(text, file_format)) == _numbers(model):
                return text
        raise ValueError(
            "onnx's own text format would lose some of this model's numbers; "
            "save it as .onnx, .json or .textproto"
        )
    return text
