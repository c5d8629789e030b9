"""Takes nodes out, and connects their readers to one of their inputs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx import ModelProto, NodeProto

from lowerkit.onnx._editor.edits import calls, retyping, scopes
from lowerkit.onnx._editor.edits.passthrough import Prover
from lowerkit.onnx._editor.edits.scopes import Cut, Namespace, Scope


class Removed(NamedTuple):
    done: int
    kept: int


def _matches(spaces: Sequence[Namespace], text: str) -> Iterator[tuple[Scope, NodeProto]]:
    for space in spaces:
        for scope in space.scopes:
            yield from ((scope, node) for node in scope.nodes if text in str(node.op_type))


def _others_are_read(scope: Scope, node: NodeProto, result: str) -> bool:
    return any(name != result and name and name in scope.uses for name in node.output[:])


def bypass(cuts: Sequence[Cut]) -> None:
    for scope, node, source, result in cuts:
        scope.bypass(node, source, result)
    for space in {cut.scope.space for cut in cuts}:
        space.commit()


def remove_dropout(model: ModelProto) -> Removed:
    """Remove each node with Dropout in its type that is shown to have no effect."""
    spaces = scopes.namespaces(model)
    prover, cuts, kept = Prover(spaces), [], 0
    for scope, node in _matches(spaces, "Dropout"):
        source = prover.source_of(scope, node, 0) if node.output else ""
        if source and not _others_are_read(scope, node, node.output[0]):
            cuts.append(Cut(scope, node, source, node.output[0]))
        else:
            kept += 1
    bypass(cuts)
    return Removed(len(cuts), kept)


def _edge(node: NodeProto, side: str, index: int) -> str:
    names = getattr(node, side)[:]
    if not -len(names) <= index < len(names):
        raise IndexError(f"cannot remove {node.op_type!r}: it has no {side} {index}")
    if side == "input" and not names[index]:
        raise ValueError(f"cannot remove {node.op_type!r}: its input {index} is omitted")
    return str(names[index])


def remove_function(model: ModelProto, text: str, input_id: int, output_id: int) -> Removed:
    """Remove each node with `text` in its type, unless another of its outputs is read."""
    spaces = scopes.namespaces(model)
    # What stands inside a function that is itself removed does not matter.
    outside = [s for s in spaces if not (s.function and text in str(s.function.name))]
    found = [
        Cut(scope, node, _edge(node, "input", input_id), _edge(node, "output", output_id))
        for scope, node in (_matches(outside, text) if text else ())
    ]
    if not found:
        op_types = (node.op_type for _, node in _matches(outside, ""))
        raise calls.NoMatchError("node whose type contains", text, op_types)
    cuts = [cut for cut in found if not _others_are_read(cut.scope, cut.node, cut.result)]
    prover = Prover(spaces)
    if real := [
        Cut(scope, node, source, result)
        for scope, node, source, result in cuts
        if result and prover.source_of(scope, node, output_id % len(node.output)) != source
    ]:
        retyping.replace_with_identities(spaces, real)
    bypass(cuts)
    return Removed(len(cuts), len(found) - len(cuts))
