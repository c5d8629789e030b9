"""Finds the steps whose results the new type would spoil. `rules` follows up each finding."""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from onnx import TensorProto

from lowerkit.onnx._editor.precision import operators as ops
from lowerkit.onnx._editor.precision import origins, ranges, steps
from lowerkit.onnx._editor.precision.origins import Origin, Origins
from lowerkit.onnx._editor.precision.steps import Reason, Step, Value
from lowerkit.onnx._file import protos

# The most steps between the parts of one pattern.
_REACH = 5


class Hazard(enum.IntEnum):
    """How a value may lie outside the new type's range."""

    NONE = 0
    FACTOR = 1  # the inverse of a SCALE: either way, until data has been multiplied by it
    SCALE = 2  # a sum of squares, say: either way, until data has been divided by it
    SMALL = 3
    LARGE = 4


class Finding(NamedTuple):
    step: Step
    reason: Reason
    hazard: Hazard = Hazard.NONE  # of its results
    number: float | None = None  # the value of a constant that does not fit


def _is_a_divisor(constant: Step) -> bool:
    """Or is read in another way in which its smallest values matter most."""
    return any(ops.SHRINKING.get(u.step.op) == u.position for u in constant.results[0].uses)


def _before_moves(value: Value) -> Step:
    """The step that computed the value."""
    for _ in range(_REACH):
        if value.step.op in ops.MOVES and len(value.step.uses) == 1:
            value = value.step.uses[0].value
    return value.step


class Finder:
    def __init__(self, all_steps: Sequence[Step], found: Origins, target: int) -> None:
        self._steps, self._origins, self._target = all_steps, found, target
        self._smallest = float(found.limits.smallest_normal)
        self._normalized: set[Value] = set()

    def _vanishes(self, number: float) -> bool:
        """Whether it is an epsilon, or 1 less or plus an epsilon."""
        size = abs(number)
        return 0 < size < self._smallest or size != 1 == self._origins.rounded(size)

    def _constants(self) -> Iterator[Finding]:
        highest = float(self._origins.limits.max)
        for step, (extreme, has_limit) in self._origins.ranges.items():
            tensor: Any = origins.tensor_behind(step)
            step.saturates = has_limit and step.op == steps.CONSTANT
            if abs(extreme) > highest:
                yield Finding(step, Reason.LARGE, Hazard.LARGE, extreme)
            elif has_limit and not step.saturates:
                yield Finding(step, Reason.LARGE, Hazard.LARGE)
            elif tensor.data_type == self._target:
                continue
            elif 0 < abs(extreme) < self._smallest:
                yield Finding(step, Reason.SMALL, Hazard.SMALL, extreme)
            elif self._vanishes(extreme) and protos.element_count(tensor) == 1:
                yield Finding(step, Reason.SMALL, Hazard.SCALE, extreme)
            elif _is_a_divisor(step) and (least := ranges.least_size_in(tensor)) < self._smallest:
                yield Finding(step, Reason.SMALL, Hazard.SMALL, least)

    def _is_square(self, step: Step) -> bool:
        read = [use.value for use in step.uses[:3]]
        if step.op == "Pow" and read:
            return len(read) == 1 or (self._origins.extreme_of(read[1]) or 2) >= 2
        return step.op in ("Mul", "Einsum") and len(read) == 2 and read[0] is read[1]

    def _sum(self, step: Step) -> Iterator[Finding]:
        """A sum of squares or exponentials, with the mean and the residual stream before it."""
        first = step if step.op in ops.NORMS else _before_moves(step.uses[0].value)
        if not first.uses or not (first is step or first.op == "Exp" or self._is_square(first)):
            return
        yield Finding(first, Reason.NORMALIZATION, Hazard.SCALE)
        given = first.uses[0].value
        if (centered := _before_moves(given)).op == "Sub" and len(centered.uses) == 2:
            mean = _before_moves(centered.uses[1].value)
            if mean.op == "ReduceMean":
                yield from (Finding(each, Reason.NORMALIZATION) for each in (centered, mean))
                given = centered.uses[0].value
        # The sum of a residual stream grows with each layer. Keeping it costs no cast, since the
        # layer's result is then cast in place of the sum.
        self._normalized.add(given)
        if given.step.op == "Add" and any(u.value in self._normalized for u in given.step.uses):
            yield Finding(given.step, Reason.RESIDUAL)

    def _ways_to_squares(self, step: Step, reach: int) -> list[Step]:
        """The steps from this one back to each square that it may be a weighted sum of."""
        if self._is_square(step):
            return [step]
        passes = step.op in ops.COUNTING or step.op in ops.SUMS or step.op in ops.PRODUCTS
        earlier = [use.value.step for use in step.uses[:3]] if passes and reach else []
        ways = [each for one in earlier for each in self._ways_to_squares(one, reach - 1)]
        return ways and [*ways, step]

    def _counts(self, step: Step) -> bool:
        found = {use.position: self._origins.of(use.value) for use in step.uses}
        to = (
            protos.attribute_of(step.node, "to")
            if step.op in ops.CASTS and not step.results
            else None
        )
        if (
            step.op in ops.ROUNDING
            or step.op in ops.COMPARISONS
            or (to and to.i != TensorProto.BOOL)
        ):
            return max(found.values()) < Origin.DATA
        return step.op == "Range" or found.get(ops.SHRINKING.get(step.op, -1)) is Origin.COUNTS

    def _lacks_a_kernel(self, step: Step) -> bool:
        reduction = (
            protos.attribute_of(step.node, "reduction") if step.op.startswith("Scatter") else None
        )
        is_missing = step.op in ops.WITHOUT_FLOAT16_KERNEL or (reduction and reduction.s != b"none")
        return bool(is_missing) and self._target == TensorProto.FLOAT16

    def _arithmetic(self) -> Iterator[Finding]:
        for step in self._steps:
            if self._lacks_a_kernel(step):
                yield Finding(step, Reason.NO_KERNEL)
            if not step.uses:
                continue
            first = step.uses[0].value.step
            if step.op in ops.SUMS or step.op in ops.NORMS:
                yield from self._sum(step)
            elif self._counts(step):
                yield Finding(step, Reason.COUNTS)
            elif step.op == "Sqrt":
                for each in self._ways_to_squares(first, _REACH):
                    yield Finding(each, Reason.NORMALIZATION, Hazard.SCALE)
            elif step.op == "Clip" and step.node:  # before opset 11, the bounds are attributes
                if any(self._vanishes(each.f) for each in step.node.attribute):
                    yield Finding(step, Reason.SMALL, Hazard.SCALE)
            elif step.op == "Pad" and step.node:  # and so is its fill
                highest = float(self._origins.limits.max)
                if any(highest < abs(each.f) < math.inf for each in step.node.attribute):
                    yield Finding(step, Reason.LARGE, Hazard.LARGE)
            elif step.op == "Softmax" and step.reason is Reason.ASKED and first.op == "Add":
                # A mask's lowest float plus a negative score would be an infinity.
                yield Finding(first, Reason.ASKED)

    def _quantization(self) -> Iterator[Finding]:
        """A runtime fuses what stands between a dequantizing and a quantizing node."""
        dequantized: set[Step] = set()
        for step in self._steps:
            if step.op in ops.QUANTIZING:
                has_scale = step.op == "DynamicQuantizeLinear"
                yield Finding(step, Reason.QUANTIZED, Hazard.FACTOR if has_scale else Hazard.NONE)
            between = []
            if step.op == "DequantizeLinear":
                dequantized.update(use.step for value in step.results for use in value.uses)
            elif step.op == "QuantizeLinear" and step.uses:
                between = [step.uses[0].value.step]
                if between[0].op in ("Relu", "Clip") and between[0].uses:
                    between.append(between[0].uses[0].value.step)
                between *= not dequantized.isdisjoint(between)
            elif (
                step.op in ops.CASTS and step.source and step.source.step.op in ops.INTEGER_PRODUCTS
            ):
                between = [step, *(use.step for value in step.results for use in value.uses)]
            yield from (Finding(each, Reason.QUANTIZED) for each in between)

    def _positions(self) -> Iterator[Finding]:
        """In float16, an angle or a coordinate of 5,000 is off by up to 2."""
        for table, reason in (
            (ops.ANGLES_AT, Reason.ANGLES),
            (ops.COORDINATES_AT, Reason.COORDINATES),
        ):
            found = {step: None for step in self._steps if step.op in table}
            uses = [use for step in found for use in step.uses if use.position == table[step.op]]
            for use in uses:
                step = use.value.step
                is_cheap = step.op in ops.ARITHMETIC or self._origins.is_outer_product(step)
                if is_cheap and step not in found:
                    found[step] = None
                    uses += step.uses
            yield from (Finding(step, reason) for step in found)
        # A runtime that computes in float32 can then drop the cast of a table of sines.
        for step in self._steps:
            if step.op == "Unsqueeze" and any(u.value.step.op in ops.ANGLES_AT for u in step.uses):
                yield Finding(step, Reason.ANGLES)

    def findings(self) -> list[Finding]:
        """If a step has several, the summary gives the first one's reason."""
        kinds = self._quantization, self._arithmetic, self._constants, self._positions
        return [finding for find in kinds for finding in find()]
