"""Strips what exporters record about the source code and the machine."""

import re
from typing import Any

from onnx import AttributeProto, FunctionProto, ModelProto, TensorProto

from lowerkit.onnx._editor.edits import scopes
from lowerkit.onnx._file import protos

_PATH_OR_TRACE = re.compile(
    r"""
      (?<![\w:/.<\\-]) (?: ~ | \.\.? )? / [\w.@+~-]+ (?: / | \.\w )  # /home/me, but not in a URL
    | (?<![\w/]) ~/ | :/(?!/)\w | file:/
    | (?<!\w) [A-Za-z]:\\ | (?<![\w\\]) \\\\[\w.-]+\\                # C:\Users, \\server\share
    | \.(?:py|ipynb)\b | Traceback\ \( | stack_?trace | ^pkg\.torch
    """,
    re.VERBOSE,
)


def _is_local(text: object) -> bool:
    return _PATH_OR_TRACE.search(str(text)) is not None


def _strip(message: Any) -> int:
    count = 0
    if message.HasField("doc_string"):
        count += 1
        message.ClearField("doc_string")
    if entries := getattr(message, "metadata_props", None):
        count += len(entries)
        message.ClearField("metadata_props")
    return count


def _strip_tensor(tensor: TensorProto) -> int:
    # onnx's loader can leave the folder that it read from in here.
    folders = [entry for entry in tensor.external_data[:] if entry.key == "basepath"]
    protos.remove_all(tensor.external_data, folders)
    return len(folders) + _strip(tensor)


def _strip_model(model: ModelProto) -> int:
    """Removes those of the model's own entries that hold a file path or a stack trace.

    The others stay, since applications read labels and settings from them.
    """
    local = [e for e in model.metadata_props if _is_local(e.key) or _is_local(e.value)]
    protos.remove_all(model.metadata_props, local)
    texts = ("doc_string", "producer_name", "producer_version", "domain")
    fields = [field for field in texts if _is_local(getattr(model, field))]
    for field in fields:
        model.ClearField(field)
    if has_local_name := _is_local(model.graph.name):
        model.graph.name = "main_graph"
    return len(local) + len(fields) + has_local_name


def clear_metadata(model: ModelProto) -> int:
    """Removes metadata entries and doc strings, and returns their number."""
    described: list[Any] = []
    attributes: list[AttributeProto] = []
    for scope in [scope for space in scopes.namespaces(model) for scope in space.scopes]:
        body = scope.body
        described += body, *scope.nodes, *body.value_info
        attributes += (attribute for node in scope.nodes for attribute in node.attribute[:])
        if isinstance(body, FunctionProto):
            attributes += body.attribute_proto
        else:
            described += *body.input, *body.output
    tensors = list(protos.all_tensors(model))
    count = sum(map(_strip, described)) + sum(map(_strip, attributes))
    return count + sum(_strip_tensor(tensor) for tensor, _ in tensors) + _strip_model(model)
