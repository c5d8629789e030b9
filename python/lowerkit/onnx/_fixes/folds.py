"""Finds the nodes that onnxscript's constant folding would get wrong."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir


def is_random(node: Any) -> bool:
    """Those that stock's lists lack. A Dropout that does not train is gone before this is asked."""
    return not node.domain and node.op_type in ("Bernoulli", "Dropout")


def _is_far_from_zero(node: Any) -> bool:
    """So far that its exponential, or that of a difference, leaves the range of its type."""
    tensor = node.inputs[0].const_value
    limit = 4 if tensor.dtype == ir.DataType.FLOAT16 else 40
    return bool(np.abs(tensor.numpy().astype(float)).max(initial=0) > limit)


def _has(node: Any, name: str, value: object) -> bool:
    return name in node.attributes and bool(node.attributes[name].value == value)


# The optimizer computes with onnx.reference, which is wrong for these nodes, or overflows.
_MISCOMPUTED: dict[str, Callable[[Any], bool]] = {
    "AveragePool": lambda node: _has(node, "ceil_mode", 1),
    "Erf": lambda node: node.inputs[0].dtype == ir.DataType.DOUBLE,
    "LogSoftmax": _is_far_from_zero,
    "NegativeLogLikelihoodLoss": lambda node: _has(node, "ignore_index", -1),
    "Resize": lambda node: (
        _has(node, "coordinate_transformation_mode", "align_corners") and len(node.inputs) < 4
    ),
    "ScatterElements": lambda node: _has(node, "reduction", "mul"),
    "SoftmaxCrossEntropyLoss": _is_far_from_zero,
    "Softplus": _is_far_from_zero,
}


def fix_against_computing(node: Any) -> str | None:
    """The name of the fix that keeps a node with constant inputs in the graph, if one does."""
    if node.domain or not (is_random(node) or node.op_type in _MISCOMPUTED):
        return None
    if any(value is not None and value.const_value is None for value in node.inputs):
        return None
    if is_random(node):
        return "random_draws"
    return "miscomputed_constant" if _MISCOMPUTED[node.op_type](node) else None


def _may_be_negative(node: Any, state: Any) -> bool:
    """Stock drops the Abs of any sum of sizes, and names such a sum "s0+-5"."""
    sizes = state.get_shape_value(node.inputs[0]) or ()
    names = [str(size) for size in sizes if not isinstance(size, int)]
    return any("+-" in name or name.startswith("-") for name in names)


def _makes_a_matrix(node: Any, state: Any) -> bool:
    """Stock goes on to read the result as the vector of sizes that it was made from."""
    shape = node.outputs[0].shape
    return (
        shape is not None and len(shape) > 1 and state.get_shape_value(node.inputs[0]) is not None
    )


def _has_unknown_pieces(node: Any, _: Any) -> bool:
    """Stock fails on a computed step, and makes a Split without outputs of an empty axis."""
    if len(node.inputs) < 2 or node.inputs[1] is None or (step := node.inputs[1]).shape != ():
        return False
    shape = node.inputs[0].shape
    return step.const_value is None or (
        shape is not None and shape[node.attributes.get_int("axis", 0)] == 0
    )


# By operator: the fix's name, and whether stock's evaluator would be wrong for a node.
GUARDS: dict[str, tuple[str, Callable[[Any, Any], bool]]] = {
    "Abs": ("abs_of_sizes", _may_be_negative),
    "Reshape": ("matrix_of_sizes", _makes_a_matrix),
    "SplitToSequence": ("computed_split", _has_unknown_pieces),
}
