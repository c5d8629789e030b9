"""Cleans the call stacks that the exporter writes into each node under `verbose=True`."""

import functools
import os
from collections.abc import Iterator
from typing import Any

from lowerkit._frames import PACKAGE, STAND_IN

_LAUNCHER = os.path.join(PACKAGE, "_cli", "")
_CHECKERS = os.path.join(PACKAGE, "_verify", "")


def _users_frames(stack: str) -> str:
    """The stack has a line `file(line): function` for each frame, from the innermost outwards."""
    lines = stack.splitlines(keepends=True)
    # The checkers call each other through the standard library.
    if checkers := [at for at, line in enumerate(lines) if line.startswith(_CHECKERS)]:
        del lines[checkers[0] : checkers[-1]]
    kept = []
    for line in lines:
        if line.startswith(_LAUNCHER):  # beyond it is only what started `lowerkit run`
            break
        if not (line.startswith(PACKAGE) or line.endswith(f": {STAND_IN}\n")):
            kept.append(line)
    return "".join(kept)


def _nodes(body: Any) -> Iterator[Any]:
    for node in body.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g)


def without_our_frames(serialized: bytes) -> bytes:
    """The model with the stacks that its nodes would have without lowerkit."""
    if os.fsencode(PACKAGE) not in serialized:
        return serialized
    import onnx

    model = onnx.load_model_from_string(serialized)
    clean = functools.cache(_users_frames)
    for body in (model.graph, *model.functions):
        for node in _nodes(body):
            if node.doc_string:
                node.doc_string = clean(node.doc_string)
    cleaned: bytes = model.SerializeToString()
    return cleaned
