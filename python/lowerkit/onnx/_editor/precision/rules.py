"""Decides which steps stay wide: those that `patterns` finds, and what follows from them."""

from collections.abc import Iterable

from lowerkit.onnx._editor.precision import operators as ops
from lowerkit.onnx._editor.precision import steps, types
from lowerkit.onnx._editor.precision.origins import Origin, Origins
from lowerkit.onnx._editor.precision.patterns import Finder, Finding, Hazard
from lowerkit.onnx._editor.precision.steps import Flow, Mode, Reason, Step, Use, Value

# The sign of a bound that does nothing to ordinary values, by operator and input.
_LOOSE_BOUNDS = {("Clip", 1): -1, ("Clip", 2): 1, ("Max", 0): -1, ("Max", 1): -1}
_LOOSE_BOUNDS |= {("Min", 0): 1, ("Min", 1): 1}


class _Rules:
    def __init__(self, flow: Flow, target: int) -> None:
        self._steps = [step for step in flow.steps if step.uses or step.results]
        self._target = target
        # Nothing is spoilt by float32, so the weights need not be read.
        self._origins = Origins(self._steps if target != types.FLOAT32 else (), target)
        self._hazards: dict[Value, Hazard] = {}
        self._containers: set[tuple[Value, Mode]] = set()
        self._changed = [step for step in self._steps if step.mode]
        self._endangered: list[tuple[Value, Hazard, Reason]] = []

    def _keep(self, step: Step, reason: Reason | None, mode: Mode = Mode.FLOAT32) -> None:
        if step.mode < mode:
            step.mode, step.reason = mode, reason
            self._changed.append(step)

    def _endanger(self, step: Step, hazard: Hazard, reason: Reason) -> None:
        self._keep(step, reason)
        self._endangered += ((value, hazard, reason) for value in step.results if hazard)

    def _meets_data(self, use: Use) -> bool:
        others = (each.value for each in use.step.uses if each.position != use.position)
        return any(self._origins.of(v) is Origin.DATA and v not in self._hazards for v in others)

    def _hazard_after(self, use: Use, hazard: Hazard) -> Hazard:
        step, place = use.step, (use.step.op, use.position)
        if step.op in ops.BOUNDED or place == ("Attention", 3):
            return Hazard.NONE
        if hazard is Hazard.LARGE:
            is_loose = _LOOSE_BOUNDS.get(place, 0) * self._origins.extreme_of(use.value) > 0
            return Hazard.NONE if is_loose else hazard
        inverts = place in (("Div", 1), ("Reciprocal", 0)) or (
            place == ("Pow", 0) and self._origins.extreme_of(step.uses[-1].value) < 0
        )
        if hazard is Hazard.SMALL:
            if inverts:
                return Hazard.LARGE
            if len(step.uses) == 1 or (step.op in ops.PRODUCTS and use.position < 2):
                return hazard
            # An epsilon has been added to something, which may have been zero.
            return Hazard.SCALE if step.op in ops.ARITHMETIC else Hazard.NONE
        if (inverts or (step.op == "Mul" and hazard is Hazard.FACTOR)) and self._meets_data(use):
            return Hazard.NONE
        if inverts:
            return Hazard.FACTOR if hazard is Hazard.SCALE else Hazard.SCALE
        return hazard

    def _spread_hazard(self, value: Value, hazard: Hazard, reason: Reason) -> None:
        if self._hazards.get(value, Hazard.NONE) >= hazard:
            return
        self._hazards[value] = hazard
        for use in value.uses:
            is_cheap = use.step.op in ops.ARITHMETIC or use.step.op in ops.SUMS
            if not use.takes_any_type and (is_cheap or hazard > Hazard.SCALE):
                self._endanger(use.step, self._hazard_after(use, hazard), reason)

    def _spread_mode(self, step: Step) -> None:
        # A sequence cannot be cast, so all who touch it have one type.
        for value in (*step.results, *(use.value for use in step.uses)):
            if not types.is_tensor(value.type) and (value, step.mode) not in self._containers:
                self._containers.add((value, step.mode))
                for other in (value.step, *(use.step for use in value.uses)):
                    self._keep(other, step.reason, step.mode)
        if step.saturates:
            self._endanger(step, Hazard.LARGE, Reason.LARGE)
        # Nothing is gained by rounding a constant or a count that is then made wide again.
        for value, spelled, *_ in step.uses:
            wanted, old = step.type_for(spelled, self._target), types.element(value.type)
            if wanted == self._target:
                continue
            if value.step.tensor is not None and old in (wanted, self._target):
                stays = old != types.FLOAT32
                self._keep(value.step, step.reason, Mode.AS_IT_IS if stays else Mode.FLOAT32)
            elif self._origins.of(value) < Origin.DATA:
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

    def apply(self) -> list[Finding]:
        found: list[Finding] = []
        if self._target != types.FLOAT32:
            found = Finder(self._steps, self._origins, self._target).findings()
            for step, reason, hazard, _ in found:
                self._endanger(step, hazard, reason)
                while self._endangered:
                    self._spread_hazard(*self._endangered.pop())
            self._settle()
            self._save_casts()
        self._settle()
        return found


def apply(flow: Flow, target: int) -> list[Finding]:
    """Sets each step's mode and reason. Returns the findings that they follow from."""
    return _Rules(flow, target).apply()
