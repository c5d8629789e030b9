"""Reads from an operator's schema the types of a node's values, and which of them may change."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx.defs

from lowerkit.onnx._editor.precision import types

# The attributes that state the element type of a result.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype")
# Where none of them does, the result has the elements of this input.
_ELEMENTS_FROM = dict.fromkeys(
    (
        *("Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike"),
        *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SplitToSequence"),
    ),
    0,
) | {"DequantizeLinear": 1}
# Inputs that hold coordinates, counts or frequencies, and have a type of their own.
_EXACT_INPUTS = {"Resize": (1, 2), "OneHot": (0, 1), "MelWeightMatrix": (3, 4)}
# Results that have the type of `stash_type`, which is always made float32.
_STASHED_OUTPUTS = {"LayerNormalization": (1, 2)}


class Schema(NamedTuple):
    name: str
    # The type variable of each parameter. The last may stand for any number of them.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: dict[str, frozenset[str]]
    type_attribute: str | None
    default_type: str | None
    is_tied: bool  # to the types that it has, by more than its type variables

    def __hash__(self) -> int:
        return id(self)


class Signature(NamedTuple):
    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...]
    # The positions that are float32, whichever type the node computes in.
    wide_inputs: frozenset[int]
    wide_outputs: frozenset[int]
    has_target: bool


@functools.lru_cache(maxsize=4096)
def schema_of(domain: str, op_type: str, version: int) -> Schema | None:
    try:
        found: Any = onnx.defs.get_schema(op_type, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    inputs, outputs = (tuple(p.type_str for p in side) for side in (found.inputs, found.outputs))
    allowed = {variable: frozenset([variable]) for variable in (*inputs, *outputs)}
    allowed |= {c.type_param_str: frozenset(c.allowed_type_strs) for c in found.type_constraints}
    attribute = next((name for name in _TYPE_ATTRIBUTES if name in found.attributes), None)
    default = found.attributes[attribute].default_value.i if attribute else 0
    if op_type == "SequenceEmpty":
        default = types.FLOAT32
    kinds = {each.type for each in found.attributes.values()}
    is_tied = op_type == "BitCast" or onnx.defs.OpSchema.AttrType.TENSOR in kinds
    return Schema(op_type, inputs, outputs, allowed, attribute, types.tensor_of(default), is_tied)


def _variables(formal: Sequence[str], count: int) -> list[str]:
    return [formal[min(index, len(formal) - 1)] for index in range(count)]


def _whatever_the_input(allowed: frozenset[str]) -> str | None:
    if len(allowed) == 1:
        return next(iter(allowed))
    return None if any(map(types.is_float, allowed)) else types.OTHER


def _unbound_result(
    schema: Schema, allowed: frozenset[str], inputs: Sequence[str | None], stated: str | None
) -> str | None:
    """The type of a result that shares its type variable with no input."""
    first = inputs[0] if inputs else None
    if schema.name == "Optional":
        inner = first or stated
        return inner and f"optional({inner})"
    if schema.name == "OptionalGetElement":
        return first[len("optional(") : -1] if first and first.startswith("optional(") else first
    source = stated or schema.default_type
    if not source and (index := _ELEMENTS_FROM.get(schema.name, len(inputs))) < len(inputs):
        source = inputs[index]
    if not source or len(allowed) == 1:
        return _whatever_the_input(allowed)
    fitting = (each for each in allowed if types.element(each) == types.element(source))
    return min(fitting, default=None if types.is_float(source) else types.OTHER)


@functools.lru_cache(maxsize=4096)
def signature(
    schema: Schema, given: tuple[str | None, ...], results: int, stated: str | None, target: int
) -> Signature | None:
    """None if the node does not fit its schema. In `given`, an omitted input is an empty string."""
    if (given and not schema.inputs) or (results and not schema.outputs):
        return None
    allowed = schema.allowed
    taken, made = _variables(schema.inputs, len(given)), _variables(schema.outputs, results)
    bound = {variable: each for variable, each in zip(taken, given, strict=True) if each}
    inputs = tuple(
        (bound.get(variable) or _whatever_the_input(allowed[variable])) if each is None else each
        for variable, each in zip(taken, given, strict=True)
    )
    outputs = tuple(
        bound.get(variable) or _unbound_result(schema, allowed[variable], inputs, stated)
        for variable in made
    )
    wide_inputs = set(_EXACT_INPUTS.get(schema.name, ()))
    wide_outputs = frozenset(_STASHED_OUTPUTS.get(schema.name, ()))
    floats = [
        (index, variable, each)
        for index, (variable, each) in enumerate(zip(taken, inputs, strict=True))
        if each and types.is_float(each) and index not in wide_inputs
    ]
    floats += [
        (-1, variable, each)
        for index, (variable, each) in enumerate(zip(made, outputs, strict=True))
        if each and types.is_float(each) and index not in wide_outputs
    ]
    has_target = True
    for index, variable, each in floats:
        if not allowed[variable] >= {each, types.with_element(each, types.FLOAT32)}:
            return None
        if types.with_element(each, target) not in allowed[variable]:
            if variable in made or variable == floats[0][1]:
                has_target = False
            else:
                wide_inputs.add(index)
    return Signature(inputs, outputs, frozenset(wide_inputs), wide_outputs, has_target)
