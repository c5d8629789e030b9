"""`lowerkit compare`: the second ONNX file is the subject, and the first its reference."""

import contextlib
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lowerkit import _extras

_extras.require("check", "onnx")

from lowerkit._check import closeness, locating, made_up_inputs, trials
from lowerkit._check.closeness import Difference, Tolerance
from lowerkit._check.outcomes import RefusedError, SubjectError, UncheckableError
from lowerkit._check.report import CheckReport, Trial, summed_up
from lowerkit._check.sizes import DynamicAxes
from lowerkit._check.subjects import Slot
from lowerkit._check.subjects.onnx import OnnxSubject
from lowerkit._check.trials import Case

_ROUNDING = Tolerance("float32").rounding


def _pairs(first: Sequence[str], second: Sequence[str]) -> list[tuple[int, int]]:
    """By name. If as many are left on both sides, they were renamed, and go by their order."""
    places = {name: at for at, name in enumerate(second)}
    pairs = [(at, places.pop(name)) for at, name in enumerate(first) if name in places]
    left = sorted(set(range(len(first))).difference(at for at, _ in pairs))
    return sorted(
        pairs + list(zip(left, places.values(), strict=True) if len(left) == len(places) else ())
    )


def _as_type(array: Any, slot: Slot) -> Any:
    dtype = np.dtype(slot.dtype)
    if (
        array.dtype.kind == "V"
        and array.itemsize == dtype.itemsize
        and not closeness.is_float(array.dtype)
    ):
        return array.view(dtype)  # NumPy saves bfloat16 as plain bytes
    if dtype.kind == "O":
        return array.astype(str).astype(object)
    if array.dtype.kind not in "OSU":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        if closeness.is_float(dtype) or np.array_equal(cast, array):
            return cast
    raise ValueError(f"the input {slot.name!r} takes {dtype.name}, not these {array.dtype.name}")


def _read_inputs(path: str, slots: Sequence[Slot]) -> list[Any]:
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zipfile.zlib.error) as error:  # type: ignore[attr-defined]
        raise ValueError(f"{path!r} is not a whole .npz file of plain arrays ({error})") from None
    unnamed = [f"arr_{at}" for at in range(len(slots))]  # as from `numpy.savez(file, x, y)`
    names = unnamed if list(arrays) == unnamed else [slot.name for slot in slots]
    if missing := [name for name in names if name not in arrays]:
        raise ValueError(f"{path!r} lacks the input {missing[0]!r}; it has {list(arrays)[:8]}")
    return [_as_type(arrays[name], slot) for name, slot in zip(names, slots, strict=True)]


class _Comparison:
    def __init__(self, first: OnnxSubject, second: OnnxSubject, limits: Any) -> None:
        self._first, self._second = first, second
        precision = closeness.coarsest([first.precision, second.precision])
        self._tolerance = Tolerance(precision, *limits)
        names = ([slot.name for slot in each.slots] for each in (first, second))
        self._sources = {theirs: ours for ours, theirs in _pairs(*names)}
        if lacking := [x for at, x in enumerate(second.slots) if at not in self._sources]:
            raise UncheckableError(f"only the second model has the input {lacking[0].name!r}")
        self._outputs: list[tuple[int, int]] = []
        self.notes: list[str] = []

    def _reference(self, values: Sequence[Any]) -> Any:
        try:
            return self._first.run(values)
        except SubjectError as error:
            raise RefusedError(f"for the first model, {error}") from None

    def _example(self, inputs: str | None) -> Case:
        slots, refusal = self._first.slots, None
        if inputs is None:
            self.notes.append(
                "The inputs are made up, from a fixed seed. Give real ones with --inputs."
            )
            choices = made_up_inputs.candidates(self._first.model, slots)
        else:
            choices = iter([_read_inputs(inputs, slots)])
        for values in choices:
            try:
                return Case("given" if inputs else "made up", values, self._reference(values))
            except RefusedError as error:
                refusal = refusal or str(error)
        raise UncheckableError(
            f"{refusal}" + ("" if inputs else "; give real inputs with --inputs")
        )

    def _for_second(self, values: Sequence[Any]) -> list[Any]:
        return [_as_type(values[self._sources[at]], x) for at, x in enumerate(self._second.slots)]

    def _require_same_items(self, expected: Sequence[str], found: Sequence[str]) -> None:
        """An output that both have must hold the same items, which are named as in `y[0]`."""
        first, second = (
            {x.name for x in s.model.graph.output} for s in (self._first, self._second)
        )
        for name in sorted(set(expected) ^ set(found)):
            output = name.partition("[")[0]
            if output in first and output in second:
                word = "first" if name in expected else "second"
                raise SubjectError(f"output {output!r}: only the {word} model gives {name!r}")

    def _compare(self, case: Case) -> list[Difference]:
        found, expected = self._second.run(self._for_second(case.values)), case.expected
        names = [[name for name, _ in each] for each in (expected, found)]
        self._require_same_items(*names)
        self._outputs = _pairs(*names)
        if not self._outputs:
            raise UncheckableError("the two models have no output in common")
        for side, (word, results) in enumerate((("first", expected), ("second", found))):
            paired = {pair[side] for pair in self._outputs}
            if alone := [name for at, (name, _) in enumerate(results) if at not in paired]:
                self.notes.append(
                    f"Only the {word} model has {len(alone):,} of the outputs, as {alone[0]!r}."
                )
        return [
            closeness.compare(*found[theirs], expected[ours][1], self._tolerance, any_float=True)
            for ours, theirs in self._outputs
        ]

    def _locate(self, case: Case, trial: Trial, report: CheckReport) -> None:
        """Models that agree at a coarse precision still part somewhere, by more than rounding."""
        is_wrong = trial.verdict == "wrong"
        apart = [(0, 0)] if is_wrong and not trial.outputs else []
        for pair, output in zip(self._outputs, trial.outputs, strict=False):
            if output.problem if is_wrong else (output.relative_error or 0) > _ROUNDING:
                apart.append(pair)
        if not apart:
            return
        share = max(self._tolerance.rounding if is_wrong else 0, _ROUNDING)
        runs = []
        for subject, values in (
            (self._first, case.values),
            (self._second, self._for_second(case.values)),
        ):
            runs.append(subject.record(values))
            subject.process.stop()
        theirs, report.fault = locating.first_parting(runs[0], runs[1], apart, share)
        if theirs and report.fault and theirs != report.fault:
            self.notes.insert(0, f"In the first model it is {theirs.node!r} ({theirs.node_type}).")

    def report(self, inputs: str | None) -> CheckReport:
        self._second.process.stop()  # one session at a time
        example = self._example(inputs)
        shapes = [value.shape for value in example.values]
        axes = DynamicAxes(self._first.dims_for(shapes), shapes, self._first.ranges)
        cases = [example, *trials.other_sizes(axes, example.values, self._reference)]
        self._first.process.stop()
        done = [trials.judge(case, self._compare) for case in cases]
        self._second.process.stop()
        report = summed_up(done, "the second model agrees with the first")
        at = next((at for at, trial in enumerate(done) if trial.verdict == "wrong"), 0)
        try:
            self._locate(cases[at], done[at], report)
        except UncheckableError as error:
            self.notes.append(f"The place of the difference was not found: {error}")
        self.notes += *trials.notes_on(axes), *self._tolerance.notes()
        report.notes = list(dict.fromkeys(self.notes))
        return report


def compare(
    paths: Sequence[str], inputs: str | None, rtol: float | None, atol: float | None
) -> CheckReport:
    closeness.check_limits(rtol, atol)
    with contextlib.ExitStack() as stack:
        try:
            folders = (
                stack.enter_context(tempfile.TemporaryDirectory(prefix="lowerkit-")) for _ in paths
            )
            first, second = (
                OnnxSubject(x, Path(y), stack) for x, y in zip(paths, folders, strict=True)
            )
            return _Comparison(first, second, (rtol, atol)).report(inputs)
        except UncheckableError as error:
            return CheckReport("not checked", str(error))
