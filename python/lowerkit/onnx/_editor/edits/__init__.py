"""Edits of a live ModelProto. Each takes linear time, and decides before it changes anything."""

from lowerkit import _extras

_extras.require("onnx-edit", "onnx")
