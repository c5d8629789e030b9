"""Tells the rules where a subgraph is unsafe, under `export_modules_as_functions`.

The exporter gives all calls of a module one function if their nodes are of the same kinds. It does
not look into subgraphs, so every call gets the types and constants of one call's subgraphs.
"""

import contextvars
from collections.abc import Collection

from lowerkit.onnx._opset13.control_flow import Context

# The names of the classes that become functions, in the export that this thread is in.
classes: contextvars.ContextVar[Collection[str]] = contextvars.ContextVar("classes", default=())


def is_in_a_function(g: Context) -> bool:
    if not (names := classes.get()) or g.original_node is None:
        return False
    scopes = g.original_node.scopeName().split("/")  # each is `class::name`
    return any(scope.partition("::")[0] in names for scope in scopes)
