"""Finds the line of Python that a node of a TorchScript graph came from."""

import linecache
import os
import re
from typing import Any

import torch

_TRACED_FRAME = re.compile(r"^(.+)\((\d+)\): \S+$", re.MULTILINE)
_SCRIPTED_FRAME = re.compile(r'File "(.+)", line (\d+)')
_A_FUNCTION = "UNKNOWN_INSTANCE(UNKNOWN_TYPE)"  # as a step of a module hierarchy
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TRACER = os.path.join(_TORCH, "jit") + os.sep


def _layer_of(node: Any) -> str:
    """A line of torch's own serves many layers, so this says which."""
    traced = node.scopeName().rpartition("/")[2].removeprefix("__module.")
    name = traced or node.getModuleHierarchy().replace(_A_FUNCTION, "").strip(".")
    return name and f" (in {name})"


def source_of(node: Any) -> str:
    """The innermost line of the user's own code; of torch's, if the model has no other."""
    text = node.sourceRange()
    frames = _SCRIPTED_FRAME.findall(text) or _TRACED_FRAME.findall(text)
    if not frames:
        return ""
    path, line = next(
        (frame for frame in frames if frame[0].startswith(_TRACER) or _TORCH not in frame[0]),
        frames[0],
    )
    if path.startswith(_TRACER):
        path, line = frames[0]
    # A loaded model names whatever files it likes, so only Python sources are opened.
    is_source = path.endswith(".py") and os.path.isfile(path)
    code = linecache.getline(path, int(line)).strip() if is_source else ""
    return f"{path}:{line}{_layer_of(node) if _TORCH in path else ''}" + (code and f": {code}")
