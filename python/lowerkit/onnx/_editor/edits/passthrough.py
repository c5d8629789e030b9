"""Proves that a node hands one of its inputs on unchanged."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx import AttributeProto, NodeProto, TensorProto

from lowerkit.onnx._editor.edits import calls, constants
from lowerkit.onnx._editor.edits.scopes import Namespace, Scope
from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._file import elements, protos

# The most nodes that one proof looks at. Nested calls could make it take exponential time.
LONGEST_PROOF = 200

_IS_TEST_GONE, _TRAINING_MODE_CAME = 7, 12


class _Frame(NamedTuple):
    """A call of a function whose body the proof is following."""

    call: NodeProto
    scope: Scope
    callee: Namespace
    outer: "_Frame | None"

    def argument(self, name: str) -> str:
        return _input(self.call, self.callee.root.inputs[name])


def _input(node: NodeProto, index: int) -> str:
    return str(node.input[index]) if index < len(node.input) else ""


def _bound(attribute: AttributeProto, frame: _Frame | None) -> AttributeProto | None:
    """The value of a reference. It stays a reference where that depends on the caller."""
    if not attribute.ref_attr_name or frame is None:
        return attribute
    name = attribute.ref_attr_name
    for given in frame.call.attribute:
        if given.name == name and (value := _bound(given, frame.outer)) is not None:
            return value
    return next((a for a in frame.callee.owner.attribute_proto if a.name == name), None)


def _holds_zero(tensor: TensorProto | None) -> bool:
    if tensor is None or not weights.is_readable(tensor) or any(n != 1 for n in tensor.dims):
        return False
    size = elements.raw_size(tensor.data_type, [])
    return size is not None and weights.raw_bytes(tensor) == bytes(size)


class Prover:
    def __init__(self, spaces: Sequence[Namespace]) -> None:
        self._functions = calls.by_key(spaces)
        self._steps = 0

    def _may_step(self) -> bool:
        self._steps += 1
        return self._steps <= LONGEST_PROOF

    def _is_zero(self, scope: Scope, name: str, frame: _Frame | None, if_omitted: bool) -> bool:
        while name and self._may_step():
            scope = scope.home_of(name)
            node = scope.definitions.get(name)
            if frame and name in scope.inputs:
                scope, name, frame = frame.scope, frame.argument(name), frame.outer
            elif not isinstance(node, NodeProto):
                return _holds_zero(scope.fixed_initializer(name))
            elif protos.is_standard(node, "Identity", "Cast", "CastLike"):
                name = _input(node, 0)
            elif protos.is_standard(node, "Constant") and len(node.attribute) == 1:
                form, value = node.attribute[0].name, _bound(node.attribute[0], frame)
                return value is not None and _holds_zero(constants.dense_value(form, value))
            else:
                return False
        return not name and if_omitted

    def _drops_nothing(self, scope: Scope, node: NodeProto, frame: _Frame | None) -> bool:
        opset = scope.space.standard_opset
        if opset < _IS_TEST_GONE:
            given = {a.name: a for a in node.attribute if not a.ref_attr_name}
            is_test = "is_test" in given and given["is_test"].i != 0
            return is_test or ("ratio" in given and not given["ratio"].f)
        return (
            opset < _TRAINING_MODE_CAME
            or self._is_zero(scope, _input(node, 2), frame, if_omitted=True)
            or self._is_zero(scope, _input(node, 1), frame, if_omitted=False)
        )

    def _source(self, scope: Scope, node: NodeProto, index: int, frame: _Frame | None) -> str:
        if not self._may_step():
            return ""
        if protos.is_standard(node, "Identity", "Dropout"):
            is_inert = node.op_type == "Identity" or self._drops_nothing(scope, node, frame)
            return _input(node, 0) if is_inert and index == 0 else ""
        callee = self._functions.get(protos.called_by(node))
        if callee is None or index >= len(callee.owner.output):
            return ""
        frame, name = _Frame(node, scope, callee, frame), callee.owner.output[index]
        while isinstance(inner := callee.root.definitions.get(name), NodeProto):
            name = self._source(callee.root, inner, inner.output[:].index(name), frame)
        return frame.argument(name) if name and name in callee.root.inputs else ""

    def source_of(self, scope: Scope, node: NodeProto, index: int) -> str:
        """The input that this output always equals, or an empty name."""
        self._steps = 0
        return self._source(scope, node, index, None)
