"""Decides which steps stay in float32, because the new type would spoil their results."""

import enum
from collections.abc import Iterable

import ml_dtypes
from onnx import TensorProto

from lowerkit.onnx._editor.precision import operators as ops
from lowerkit.onnx._editor.precision import ranges, steps, types
from lowerkit.onnx._editor.precision.steps import Flow, Mode, Reason, Step, Use, Value
from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._file import elements

_WIDE_NUMBERS = (TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)


class _Source(enum.IntEnum):
    """What a float value is computed from."""

    CONSTANTS = 0
    COUNTS = 1  # integers, so that it may be a large whole number
    FRACTIONS = 2  # integers too, but it has been divided or the like
    DATA = 3


class _Hazard(enum.IntEnum):
    """How a value may lie outside the new type's range."""

    NONE = 0
    SCALE = 1  # a sum of squares, say: either way, until data has been scaled by it
    SMALL = 2
    LARGE = 3


def _is_integer(value: Value | None) -> bool:
    spelled = (value and value.type) or ""
    return spelled == types.OTHER or "int" in spelled or "bool" in spelled


def _is_weight_matrix(value: Value) -> bool:
    tensor = value.step.tensor
    return tensor is not None and sum(size > 1 for size in tensor.dims) > 1


def _before_moves(value: Value) -> Step:
    """The step that computed the value. A few moves are looked through."""
    for _ in range(4):
        if value.step.op in ops.MOVES and len(value.step.uses) == 1:
            value = value.step.uses[0].value
    return value.step


class Rules:
    def __init__(self, flow: Flow, target: int) -> None:
        self._steps = [step for step in flow.steps if step.uses or step.results]
        self._target = target
        self._sources: dict[Step, _Source] = {}
        self._hazards: dict[Value, _Hazard] = {}
        self._extremes: dict[Step, float] = {}
        self._masks: set[Step] = set()
        self._normalized: set[Value] = set()
        self._changed = [step for step in self._steps if step.mode]
        self._endangered: list[tuple[Value, _Hazard, Reason]] = []
        # The constants that do not fit the new type, each with its extreme value.
        self.misfits: dict[Reason, list[tuple[str, float]]] = {Reason.LARGE: [], Reason.SMALL: []}

    def _source(self, value: Value) -> _Source:
        return self._sources.get(value.step, _Source.DATA)

    def _keep(self, step: Step, reason: Reason | None, mode: Mode = Mode.FLOAT32) -> None:
        if step.mode < mode:
            step.mode, step.reason = mode, reason
            self._changed.append(step)

    def _endanger(self, step: Step, hazard: _Hazard, reason: Reason) -> None:
        self._keep(step, reason)
        self._endangered += ((value, hazard, reason) for value in step.results)

    def _check_range(self, step: Step, tensor: TensorProto) -> None:
        info = ml_dtypes.finfo(elements.numpy_type(self._target))
        extreme, has_limit = ranges.range_of(tensor)
        size, highest = abs(extreme), float(info.max)
        self._extremes[step] = extreme
        step.saturates = has_limit and step.op == steps.CONSTANT
        if has_limit or (highest / 2 < size <= highest and info.dtype.type(size) == info.max):
            self._masks.add(step)
        if size > highest or (has_limit and not step.saturates):
            hazard, reason = _Hazard.LARGE, Reason.LARGE
        elif 0 < size < float(info.smallest_normal) and tensor.data_type != self._target:
            hazard, reason = _Hazard.SMALL, Reason.SMALL
        else:
            return
        self.misfits[reason].append((step.results[0].name, extreme))
        self._endanger(step, hazard, reason)

    def _find_source(self, step: Step) -> _Source:
        if step.tensor is not None:
            self._check_range(step, step.tensor)
            return _Source.CONSTANTS
        if step.op in ops.CASTS and step.results and step.source:
            tensor = step.source.step.tensor
            if tensor is not None and tensor.data_type in _WIDE_NUMBERS:
                if weights.is_readable(tensor):
                    self._check_range(step, tensor)
                return _Source.CONSTANTS
            if _is_integer(step.source):
                return _Source.COUNTS
        # A mask counts as data, so that it takes the new type even if it is also compared.
        if not step.uses or any(use.value.step in self._masks for use in step.uses):
            return _Source.DATA
        source = max(self._source(use.value) for use in step.uses)
        if step.op in ops.GATHERS and source is _Source.CONSTANTS:
            return _Source.DATA
        if step.op in ops.COUNTING:
            return max(source, _Source.COUNTS) if step.op == "Range" else source
        if step.op in ops.ARITHMETIC or self._is_outer_product(step):
            return max(source, _Source.FRACTIONS) if source else source
        return _Source.DATA

    def _is_outer_product(self, step: Step) -> bool:
        """Whether it may be a product of positions and frequencies, and is no layer."""
        return (
            step.op in ("MatMul", "Einsum")
            and any(self._source(use.value) < _Source.DATA for use in step.uses)
            and not any(_is_weight_matrix(use.value) for use in step.uses)
        )

    def _keep_angles(self) -> None:
        """An angle of 5,000 is off by up to 2 in float16, so all its arithmetic stays."""
        found = [step for step in self._steps if step.op in ops.TRIGONOMETRY]
        seen = set(found)
        for step in found:
            self._keep(step, Reason.ANGLES)
            for earlier in {use.value.step: None for use in step.uses}.keys() - seen:
                if earlier.op in ops.ARITHMETIC or self._is_outer_product(earlier):
                    seen.add(earlier)
                    found.append(earlier)

    def _keep_counts(self, step: Step) -> None:
        sources = {use.position: self._source(use.value) for use in step.uses}
        makes_integers = step.op in ops.CASTS and not step.results and not self._makes_bool(step)
        if step.op in ops.ROUNDING or step.op in ops.COMPARISONS or makes_integers:
            is_exact = max(sources.values(), default=_Source.DATA) < _Source.DATA
        else:
            is_count = sources.get(ops.SHRINKING.get(step.op, -1)) is _Source.COUNTS
            is_exact = is_count or step.op == "Range"
        if is_exact:
            self._keep(step, Reason.COUNTS)

    @staticmethod
    def _makes_bool(cast: Step) -> bool:
        attributes = cast.node.attribute if cast.node else ()
        return any(each.name == "to" and each.i == TensorProto.BOOL for each in attributes)

    def _is_square(self, step: Step) -> bool:
        read = [use.value for use in step.uses]
        if step.op == "Pow" and read:
            return len(read) == 1 or self._extremes.get(read[1].step, 2) >= 2
        return step.op == "Mul" and len(read) == 2 and read[0] is read[1]

    def _keep_normalization(self, step: Step) -> None:
        first = step if step.op in ops.NORMS else _before_moves(step.uses[0].value)
        if first is not step and first.op != "Exp" and not self._is_square(first):
            return
        self._endanger(first, _Hazard.SCALE, Reason.NORMALIZATION)
        if not first.uses:
            return
        given = first.uses[0].value
        if (centered := _before_moves(given)).op == "Sub" and len(centered.uses) == 2:
            mean = _before_moves(centered.uses[1].value)
            for each in (centered, mean) if mean.op == "ReduceMean" else ():
                self._keep(each, Reason.NORMALIZATION)
                given = centered.uses[0].value
        # The sum of a residual stream grows with each layer. Keeping it costs no cast, since the
        # layer's result is then cast in place of the sum.
        self._normalized.add(given)
        if given.step.op == "Add" and any(u.value in self._normalized for u in given.step.uses):
            self._keep(given.step, Reason.RESIDUAL)

    def _keep_quantized(self, step: Step) -> None:
        """A runtime fuses what stands between a dequantizing and a quantizing node."""
        self._keep(step, Reason.QUANTIZED)
        if step.op == "DynamicQuantizeLinear":
            self._endanger(step, _Hazard.SCALE, Reason.QUANTIZED)
        elif step.op == "QuantizeLinear" and step.uses:
            between = [step.uses[0].value.step]
            if between[0].op in ("Relu", "Clip") and between[0].uses:
                between.append(between[0].uses[0].value.step)
            if any(u.value.step.op == "DequantizeLinear" for each in between for u in each.uses):
                for each in between:
                    self._keep(each, Reason.QUANTIZED)

    def _match_patterns(self, step: Step) -> None:
        if step.op in ops.QUANTIZING:
            self._keep_quantized(step)
        elif step.op in ops.CASTS and step.source and step.source.step.op in ops.INTEGER_PRODUCTS:
            self._endanger(step, _Hazard.SCALE, Reason.QUANTIZED)
        elif (step.op in ops.SUMS or step.op in ops.NORMS) and step.uses:
            self._keep_normalization(step)
        elif step.op in ops.WITHOUT_FLOAT16_KERNEL and self._target == TensorProto.FLOAT16:
            self._keep(step, Reason.NO_KERNEL)
        elif step.op == "Unsqueeze" and Reason.ANGLES in (u.value.step.reason for u in step.uses):
            # A runtime that computes in float32 can then drop the cast of a table of sines.
            self._keep(step, Reason.ANGLES)
        elif step.uses:
            self._keep_counts(step)

    def _hazard_after(self, use: Use, hazard: _Hazard) -> _Hazard:
        op, position = use.step.op, use.position
        if op in ops.BOUNDED or (op == "Attention" and position == 3):
            return _Hazard.NONE
        if hazard is _Hazard.LARGE:
            extreme = self._extremes.get(use.value.step, 0)
            is_loose_bound = op == "Clip" and (position, extreme > 0) in ((1, False), (2, True))
            return _Hazard.NONE if is_loose_bound and extreme else hazard
        divides = (op, position) in (("Div", 1), ("Reciprocal", 0))
        if hazard is _Hazard.SCALE:
            others = (each.value for each in use.step.uses if each.position != position)
            scales_data = (divides or op == "Mul") and _Source.DATA in map(self._source, others)
            return _Hazard.NONE if scales_data else hazard
        if divides:
            return _Hazard.LARGE
        if len(use.step.uses) == 1 or (op in ops.PRODUCTS and position < 2):
            return hazard
        # An epsilon has been added to something, which may have been zero.
        return _Hazard.SCALE if op in ops.ARITHMETIC else _Hazard.NONE

    def _spread_hazard(self, value: Value, hazard: _Hazard, reason: Reason) -> None:
        if self._hazards.get(value, _Hazard.NONE) >= hazard:
            return
        self._hazards[value] = hazard
        for use in value.uses:
            op = use.step.op
            is_cheap = op in ops.ARITHMETIC or op in ops.SUMS
            if not use.takes_any_type and (is_cheap or hazard > _Hazard.SCALE):
                self._endanger(use.step, self._hazard_after(use, hazard), reason)

    def _spread_mode(self, step: Step) -> None:
        # A sequence cannot be cast, so all who touch it have one type.
        for value in (*step.results, *(use.value for use in step.uses)):
            if not types.is_tensor(value.type):
                for other in (value.step, *(use.step for use in value.uses)):
                    self._keep(other, step.reason, step.mode)
        if step.saturates:
            self._endanger(step, _Hazard.LARGE, Reason.LARGE)
        # Nothing is gained by rounding a constant or a count that is then made wide again.
        for value, spelled, *_ in step.uses:
            wanted, old = step.type_for(spelled, self._target), types.element(value.type)
            if wanted == self._target:
                continue
            if value.step.tensor is not None and old in (wanted, self._target):
                stays = old != types.FLOAT32
                self._keep(value.step, step.reason, Mode.AS_IT_IS if stays else Mode.FLOAT32)
            elif self._source(value) < _Source.DATA:
                self._keep(value.step, step.reason or Reason.COUNTS)

    def _settle(self) -> None:
        while self._changed or self._endangered:
            if self._endangered:
                self._spread_hazard(*self._endangered.pop())
            else:
                self._spread_mode(self._changed.pop())

    def _any_is_wide(self, ports: Iterable[Use | Value]) -> bool:
        return any(port.new_type(self._target) != self._target for port in ports)

    def _save_casts(self) -> None:
        """Keeps a step that only moves or compares wide values, if that makes a cast needless."""
        fed_wide: dict[Step, None] = {}
        for step in self._steps:
            is_move = step.op in ops.MOVES and step.results
            if step.mode or not (is_move or (not step.results and step.op != steps.OUTPUT)):
                continue
            read = [use.value for use in step.uses if use.value.step.tensor is None]
            wide = [value.step in fed_wide or self._any_is_wide([value]) for value in read]
            if is_move and all(wide) and (wide or step.op in ops.CASTS):
                fed_wide[step] = None
            elif not is_move and any(wide) and not step.uses[0].takes_any_type:
                self._keep(step, Reason.BETWEEN)
        for step in reversed(fed_wide):
            if self._any_is_wide(use for value in step.results for use in value.uses):
                self._keep(step, Reason.BETWEEN)

    def apply(self) -> None:
        if self._target != types.FLOAT32:
            for step in self._steps:
                # What a loop carries is data: its later rounds are not known yet.
                is_known = all(use.value.step in self._sources for use in step.uses)
                self._sources[step] = self._find_source(step) if is_known else _Source.DATA
            self._keep_angles()
            for step in self._steps:
                self._match_patterns(step)
            self._settle()
            self._save_casts()
        self._settle()
