"""Keeps Python's floats in double precision where torch does.

Stock makes a float32 constant of each, and computes with sizes in float32. That shows when the
number is then cast to float64, or rounded to a size.
"""

import functools
from typing import Any

import numpy as np

from lowerkit.onnx._fixes.element_types import T
from lowerkit.onnx._fixes.emitter import Emitter

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Log", "Cast", "Max", "Min")
_MOST_STEPS = 16


def _is_rounded(number: Any) -> bool:
    with np.errstate(over="ignore"):
        exact = np.array(number, np.float64)
        return not np.array_equal(exact.astype(np.float32), exact, equal_nan=True)


def _is_size(emitter: Emitter, node: Any) -> bool:
    return bool(node.op_type == "Cast" and emitter.type(node.inputs[0]) == T.INT64)


def _loses_digits(emitter: Emitter, result: Any, of_sizes: bool) -> bool | None:
    """None unless the result is computed from Python's numbers alone, and from sizes if allowed."""

    @functools.cache  # as in `s + s`, many paths may lead to one value
    def loses(value: Any, steps: int) -> bool | None:
        node = value.producer()
        if node is None or node.domain or steps > _MOST_STEPS:
            return None
        if (number := emitter.written_number(value)) is not None:
            return _is_rounded(number)
        if of_sizes and _is_size(emitter, node):
            return False
        # The result of an earlier call is a float32 tensor in torch too, unless it is a size.
        if node.op_type not in _ARITHMETIC or not (of_sizes or node.graph is None):
            return None
        if node.op_type == "Cast" and emitter.type(node.inputs[0]) != T.FLOAT:
            return None
        found = [loses(x, steps + 1) for x in node.inputs]
        return None if None in found else any(found) or node.op_type in ("Log", "Sqrt")

    return loses(result, 0)


def _in_double(emitter: Emitter, result: Any) -> Any:
    @functools.cache
    def widened(value: Any) -> Any:
        node = value.producer()
        if (number := emitter.written_number(value)) is not None:
            return emitter.value_of(number, T.DOUBLE)
        if _is_size(emitter, node):
            return emitter.cast(node.inputs[0], T.DOUBLE)
        if node.op_type == "Cast":
            return widened(node.inputs[0])
        return emitter.op(node.op_type, *map(widened, node.inputs))

    return widened(result)


def from_sizes(emitter: Emitter, value: Any) -> Any:
    """The value in float64, if it is computed from sizes and from a number that float32 rounds."""
    return _in_double(emitter, value) if _loses_digits(emitter, value, True) else None


def _mend(emitter: Emitter, node: Any, index: int, *, of_sizes: bool) -> bool:
    value = node.inputs[index]
    if emitter.type(value) != T.FLOAT or not _loses_digits(emitter, value, of_sizes):
        return False
    node.replace_input_with(index, _in_double(emitter, value))
    return True


def mend_input(emitter: Emitter, node: Any, *, rounds_a_size: bool) -> bool:
    """Gives the node a number in float64, if it has a use for the digits that stock drops."""
    if node.op_type == "Pow" and emitter.type(node.inputs[0]) == T.DOUBLE:
        return _mend(emitter, node, 1, of_sizes=False)
    if node.op_type == "Cast":
        is_to_double = node.attributes["to"].value == T.DOUBLE
    else:
        is_to_double = node.op_type == "CastLike" and emitter.type(node.inputs[1]) == T.DOUBLE
    is_exposed = is_to_double or (rounds_a_size and bool(node.inputs))
    return is_exposed and _mend(emitter, node, 0, of_sizes=rounds_a_size)
