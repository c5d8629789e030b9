"""Follows element types through ONNX nodes, and finds the inputs whose type an operator refuses.

The exporter types only the result of each call, and never checks a node against its schema.
"""

import functools
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

T = ir.DataType

# For each type, those in which an operator that lacks it can compute, the best first.
_SMALL_INTEGER = (T.INT32, T.INT64, T.FLOAT, T.DOUBLE, T.BOOL)
_STAND_INS = {
    **dict.fromkeys([T.BOOL, T.UINT8, T.INT8, T.INT16, T.UINT16], _SMALL_INTEGER),
    **dict.fromkeys([T.INT32, T.UINT32], (T.INT64, T.DOUBLE, T.FLOAT, T.BOOL)),
    **dict.fromkeys([T.INT64, T.UINT64], (T.DOUBLE, T.FLOAT, T.INT64, T.BOOL)),
    **dict.fromkeys([T.FLOAT16, T.BFLOAT16], (T.FLOAT, T.DOUBLE, T.BOOL)),
    T.FLOAT: (T.DOUBLE, T.INT64, T.BOOL),
    T.DOUBLE: (T.FLOAT, T.INT64, T.BOOL),
}
# Of two types that must agree, the later one wins.
_PROMOTION = (T.BOOL, T.UINT8, T.INT8, T.INT16, T.INT32, T.INT64)
_PROMOTION += (T.FLOAT16, T.BFLOAT16, T.FLOAT, T.DOUBLE)  # type: ignore[assignment]
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype")
_LISTED = {"value_int": T.INT64, "value_ints": T.INT64, "value_float": T.FLOAT}
_LISTED["value_floats"] = T.FLOAT
# The type of an output that neither an input nor an attribute decides.
_DEFAULTS = dict.fromkeys(["ConstantOfShape", "LayerNormalization", "DequantizeLinear"], T.FLOAT)
_LIKE_INPUT = ("Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike")


class Signature(NamedTuple):
    """An operator's inputs and outputs, each by the name of its type. The last may repeat."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: dict[str, frozenset[Any]]  # empty for a type that is no plain tensor's

    def input(self, index: int) -> str:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)]


def _data_types(texts: list[str]) -> frozenset[Any]:
    names = {text[7:-1].upper() for text in texts if text.startswith("tensor(")}
    return frozenset(dtype for dtype in T if dtype.name in names)


@functools.cache
def signature_of(operator: str, opset: int) -> Signature | None:
    if not onnx.defs.has(operator):
        return None
    schema = onnx.defs.get_schema(operator, max(opset, _first_opset(operator)))
    inputs, outputs = ([each.type_str for each in side] for side in (schema.inputs, schema.outputs))
    allowed = {name: _data_types([name]) for name in (*inputs, *outputs)}
    for constraint in schema.type_constraints:
        allowed[constraint.type_param_str] = _data_types(constraint.allowed_type_strs)
    is_mixed = not all(each.is_homogeneous for each in schema.inputs)
    return None if is_mixed else Signature(tuple(inputs), tuple(outputs), allowed)


def _first_opset(operator: str) -> int:
    """Of those from 18 on, which the exporter lowers to."""
    return next(
        v for v in range(18, onnx.defs.onnx_opset_version() + 1) if onnx.defs.has(operator, v)
    )


def _from_attributes(node: Any) -> Any:
    for name, attribute in node.attributes.items():
        if name in _TYPE_ATTRIBUTES and attribute.value:
            return T(attribute.value)
        if name == "value":
            return attribute.value.dtype
        if name in _LISTED:
            return _LISTED[name]
    return None


def is_constant(value: Any) -> bool:
    node = value.producer()
    return node is not None and node.op_type == "Constant" and not node.domain


class ElementTypes:
    """The types of one call's values. They are kept apart, since a value's own is saved."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self._found: dict[Any, Any] = {}

    def of(self, value: Any) -> Any:
        """None if it is unknown, or the value is a sequence."""
        if value is None:
            return None
        if value in self._found:
            return self._found[value]
        if value.type is None:
            return _from_attributes(value.producer()) if is_constant(value) else None
        return value.dtype if isinstance(value.type, ir.TensorType) else None

    def signature(self, node: Any) -> Signature | None:
        return None if node.domain else signature_of(node.op_type, self.opset)

    def _inputs_by_type(self, node: Any, signature: Signature) -> dict[str, list[Any]]:
        groups: dict[str, list[Any]] = {}
        for index, value in enumerate(node.inputs):
            if self.of(value) is not None:
                groups.setdefault(signature.input(index), []).append(value)
        return groups

    def follow(self, node: Any) -> None:
        """Finds the types of the node's outputs."""
        if (signature := self.signature(node)) is None:
            return
        groups = self._inputs_by_type(node, signature)
        for index, output in enumerate(node.outputs):
            name = signature.output(index)
            allowed, found = signature.allowed[name], None
            if name in groups:
                found = self.of(groups[name][0])
            elif len(allowed) == 1:
                [found] = allowed
            elif allowed and (name not in signature.inputs or node.op_type == "QuantizeLinear"):
                like = self.of(node.inputs[0]) if node.op_type in _LIKE_INPUT else None
                found = _from_attributes(node) or like or _DEFAULTS.get(node.op_type)
            if found is not None:
                self._found[output] = found

    def widen_draw(self, node: Any) -> bool:
        """Makes a node draw in float32 if it lacks the type that it is asked for."""
        if not node.op_type.startswith("Random") or (signature := self.signature(node)) is None:
            return False
        if _from_attributes(node) in (None, *signature.allowed[signature.output(0)]):
            return False
        node.attributes["dtype"] = ir.AttrInt64("dtype", T.FLOAT)
        return True

    def changes(self, node: Any) -> dict[str, tuple[Any, Any]]:
        """For each of the node's faulty types: the one meant, and the one to compute in."""
        signature = self.signature(node)
        if signature is None or not all(signature.allowed[name] for name in signature.outputs):
            return {}
        changes = {}
        for name, values in self._inputs_by_type(node, signature).items():
            types, allowed = {self.of(value) for value in values}, signature.allowed[name]
            if not allowed or (len(types) == 1 and types <= allowed):
                continue
            if not types <= _STAND_INS.keys():
                continue
            meant = self._common(values)
            used = next((t for t in (meant, *_STAND_INS[meant]) if t in allowed), None)
            if used is not None:
                changes[name] = meant, used
        return changes

    def _common(self, values: list[Any]) -> Any:
        """As in torch, a constant yields to a tensor, unless only the constant has a fraction."""

        def standing(value: Any) -> tuple[bool, bool, int]:
            dtype = self.of(value)
            rank = _PROMOTION.index(dtype) if dtype in _PROMOTION else len(_PROMOTION)
            return dtype.is_floating_point(), not is_constant(value), rank

        return self.of(max(values, key=standing))
