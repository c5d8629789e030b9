"""What each float value is computed from, and how large the constants are."""

import enum
from collections.abc import Iterable

import ml_dtypes
from onnx import TensorProto

from lowerkit.onnx._editor.precision import operators as ops
from lowerkit.onnx._editor.precision import ranges, types
from lowerkit.onnx._editor.precision.steps import LINK, Step, Value
from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._file import elements

# The other types whose values can be beyond float16's range.
_WIDE_NUMBERS = (
    *(TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64),
    *(TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64),
)


class Origin(enum.IntEnum):
    CONSTANTS = 0
    COUNTS = 1  # integers, so that it may be a large whole number
    FRACTIONS = 2  # integers too, but it has been divided or the like
    DATA = 3


def tensor_behind(step: Step) -> TensorProto | None:
    """The value of a constant, or of an integer or float64 one that the step casts."""
    if step.op not in ops.CASTS or not step.results or not step.source:
        return step.tensor
    tensor = step.source.step.tensor
    is_wide = tensor is not None and tensor.data_type in _WIDE_NUMBERS
    return tensor if is_wide and weights.is_readable(tensor) else None


def _casts_a_count(step: Step) -> bool:
    if step.op not in ops.CASTS or not step.source or step.source.step.op in ops.INTEGER_PRODUCTS:
        return False
    spelled = step.source.type or ""
    return spelled == types.OTHER or "int" in spelled or "bool" in spelled


def _is_weight_matrix(value: Value) -> bool:
    tensor = value.step.tensor
    return tensor is not None and sum(size > 1 for size in tensor.dims) > 1


def _is_carried(step: Step) -> bool:
    """Whether it enters a loop, and also comes back from the loop's body."""
    return step.op == LINK and len({use.node is None for use in step.uses}) == 2


class Origins:
    def __init__(self, steps: Iterable[Step], target: int) -> None:
        self.limits = ml_dtypes.finfo(elements.numpy_type(target))
        self.ranges: dict[Step, ranges.Range] = {}
        self._origins: dict[Step, Origin] = {}
        carried = []
        for step in steps:
            known = [use.value for use in step.uses if use.value.step in self._origins]
            if not _is_carried(step):
                is_known = len(known) == len(step.uses)
                self._origins[step] = self._find(step) if is_known else Origin.DATA
            elif any(_is_weight_matrix(value) or self._is_mask_fill(value) for value in known):
                self._origins[step] = Origin.DATA
            else:  # what a loop carries is a counter, unless its later rounds bring data in
                self._origins[step] = max([Origin.COUNTS, *map(self.of, known)])
                carried.append(step)
        self._spread_data([s for s in carried if Origin.DATA in (self.of(u.value) for u in s.uses)])

    def _spread_data(self, pending: list[Step]) -> None:
        while pending:
            if self._origins[step := pending.pop()] is not Origin.DATA:
                self._origins[step] = Origin.DATA
                pending += (use.step for value in step.results for use in value.uses)

    def of(self, value: Value) -> Origin:
        return self._origins.get(value.step, Origin.DATA)

    def extreme_of(self, value: Value) -> float:
        """That of a constant, and otherwise 0."""
        return found.extreme if (found := self.ranges.get(value.step)) else 0

    def rounded(self, number: float) -> float:
        return float(self.limits.dtype.type(min(abs(number), float(self.limits.max))))

    def is_outer_product(self, step: Step) -> bool:
        """Whether it may be a product of positions and frequencies, and is no layer."""
        return (
            step.op in ops.MATRIX_PRODUCTS
            and any(self.of(use.value) < Origin.DATA for use in step.uses)
            and not any(_is_weight_matrix(use.value) for use in step.uses)
        )

    def _is_mask_fill(self, value: Value) -> bool:
        found, highest = self.ranges.get(value.step), float(self.limits.max)
        if found is None or found.has_limit:
            return found is not None
        return abs(found.extreme) <= highest == self.rounded(found.extreme)

    def _find(self, step: Step) -> Origin:
        if (tensor := tensor_behind(step)) is not None:
            self.ranges[step] = ranges.range_of(tensor)
            return Origin.CONSTANTS
        if _casts_a_count(step):
            return Origin.COUNTS
        # A mask counts as data, so that it takes the new type even if it is also compared.
        if not step.uses or any(self._is_mask_fill(use.value) for use in step.uses):
            return Origin.DATA
        origin = max(self.of(use.value) for use in step.uses)
        if step.op in ops.GATHERS and origin is Origin.CONSTANTS:
            return Origin.DATA
        if step.op in ops.COUNTING:
            return max(origin, Origin.COUNTS) if step.op == "Range" else origin
        if step.op in ops.ARITHMETIC or self.is_outer_product(step):
            return max(origin, Origin.FRACTIONS) if origin else origin
        return Origin.DATA
