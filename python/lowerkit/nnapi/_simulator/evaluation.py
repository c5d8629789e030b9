"""Runs a decoded model, one operation at a time, and holds each result to its declared shape."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowerkit.nnapi._codes import FLOAT, INT
from lowerkit.nnapi._errors import InvalidModelError, require
from lowerkit.nnapi._simulator.decoding import SCALARS, TENSORS, Model, Operand, Operation
from lowerkit.nnapi._simulator.kernels import KERNELS, Array


def _real(stored: Array, operand: Operand) -> Any:
    if operand.type in SCALARS:
        return stored.item()
    if operand.type == FLOAT:
        return stored.astype(np.float64)
    whole = stored.astype(np.int64) - operand.zero_point
    return whole * operand.scale if operand.scale else whole


def _stored(real: Array, operand: Operand, is_quantize: bool) -> Array:
    dtype = TENSORS[operand.type]
    if operand.type == FLOAT or not operand.scale:
        return real.astype(dtype)
    if is_quantize:
        steps = (real.astype(np.float32) / np.float32(operand.scale)).astype(np.float64)
        steps = np.trunc(steps + np.copysign(0.5, steps))
    else:
        steps = np.floor(real / operand.scale + 0.5)
    limits = np.iinfo(np.int32 if operand.type == INT else dtype)  # type: ignore[type-var]
    return np.asarray(np.clip(steps + operand.zero_point, limits.min, limits.max), dtype)


def _apply(operation: Operation, model: Model, values: dict[int, Array]) -> Array:
    first, result = model.operands[operation.inputs[0]], model.operands[operation.outputs[0]]
    if operation.name == "CAST":  # which takes no notice of scales
        stored = values[operation.inputs[0]].astype(TENSORS[result.type])
    else:
        inputs = [_real(values[index], model.operands[index]) for index in operation.inputs]
        if operation.name == "PAD_V2" and first.type != FLOAT:
            inputs[2] = (inputs[2] - first.zero_point) * first.scale
        stored = _stored(KERNELS[operation.name](*inputs), result, operation.name == "QUANTIZE")
    require(
        stored.shape == result.shape,
        f"it yields the shape {stored.shape}, but its result is declared as {result.shape}",
    )
    return stored


def evaluate(model: Model, inputs: Sequence[Array]) -> list[Array]:
    """The model must have passed check_model. Arrays are as NNAPI stores them."""
    values = model.values | dict(zip(model.inputs, inputs, strict=True))
    readers = collections.Counter(index for step in model.operations for index in step.inputs)
    readers.update(model.outputs)
    for number, operation in enumerate(model.operations):
        try:
            with np.errstate(all="ignore"):
                values[operation.outputs[0]] = _apply(operation, model, values)
        except ValueError as error:  # NumPy's too, for shapes that do not go together
            raise InvalidModelError(f"operation {number} ({operation.name}): {error}") from None
        for index in operation.inputs:
            readers[index] -= 1
            if not readers[index]:
                del values[index]
    return [values[index] for index in model.outputs]
