"""`lowerkit.check`."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lowerkit._check import binding, closeness, locating, trials
from lowerkit._check.closeness import Difference, Tolerance
from lowerkit._check.eager import Eager, Results
from lowerkit._check.nesting import SCALARS, Inputs
from lowerkit._check.outcomes import RefusedError, SubjectError, UncheckableError, in_brief
from lowerkit._check.report import CheckReport, Fault, Trial, summed_up
from lowerkit._check.sizes import DynamicAxes
from lowerkit._check.subjects import Subject, opening
from lowerkit._check.trials import Case
from lowerkit._wording import counted

_RANDOM = "the model draws random numbers, or gives other results on each call"


class _Expected(NamedTuple):
    inputs: Inputs
    changes: Mapping[str, Any]
    results: Results


def _paired(found: Sequence[Any], expected: Results) -> Results:
    """Exporters keep some Python numbers as outputs, and drop others."""
    tensors = [(name, value) for name, value in expected if not isinstance(value, SCALARS)]
    for choice in expected, tensors:
        if len(choice) == len(found):
            return choice
    raise SubjectError(f"it has {counted(len(found), 'output')}, and the model {len(tensors):,}")


def _like(resized: Any, example: Any) -> Any:
    """Indexing keeps no memory format, and a `.pte` takes only that of the example."""
    if resized is example:
        return example
    order = example.dim_order()
    return resized.permute(order).contiguous().permute(np.argsort(order).tolist())


class _Check:
    def __init__(self, eager: Eager, subject: Subject, inputs: Inputs, limits: Any) -> None:
        self._eager, self._subject, self._inputs = eager, subject, inputs
        given = (
            str(getattr(x, "dtype", "")).removeprefix("torch.") for x in inputs.values.values()
        )
        precision = closeness.coarsest([eager.precision, subject.precision, *given])
        self._tolerance = Tolerance(precision, *limits)
        self._ways = binding.bindings(subject.slots, inputs)
        self._names = self._ways[0]
        self._notes: list[str] = []

    def _compare(self, case: Case) -> list[Difference]:
        found = self._subject.run(case.values)
        if self._subject.returns_writes:
            found = found[max(len(found) - len(case.expected.results), 0) :]
        differences = []
        for (name, value), (own_name, wanted) in zip(
            found, _paired(found, case.expected.results), strict=True
        ):
            value = np.asarray(value)
            if isinstance(wanted, SCALARS):  # which has neither a dtype nor a shape
                is_alike = closeness.is_float(value.dtype) == isinstance(wanted, float)
                wanted = np.asarray(wanted).astype(value.dtype if is_alike else type(wanted))
                value = value.reshape(()) if value.size == 1 else value
            difference = closeness.compare(
                name or own_name, value, wanted, self._tolerance, any_float=False
            )
            differences.append(difference)
        return differences

    def _expect(self, inputs: Inputs, changes: Mapping[str, Any]) -> _Expected:
        return _Expected(inputs, changes, self._eager.run(inputs, changes))

    def _try_example(self) -> tuple[Case, Trial]:
        """Settles on the first way to feed the export that gives the right result, if any does."""
        try:
            expected = self._expect(self._inputs, {})
        except RefusedError as error:
            raise UncheckableError(f"on the example, {error}") from None
        if not expected.results:
            raise UncheckableError("the model returns no tensor")
        if self._eager.has_drawn and not self._eager.is_steady(*expected):
            raise UncheckableError(_RANDOM)
        attempts = []
        for names in self._ways:
            case = Case("example", [self._inputs.values[name] for name in names], expected)
            attempts.append((names, case, trial := trials.judge(case, self._compare)))
            if trial.verdict != "wrong":
                break
        self._names, case, trial = attempts[-1 if trial.verdict == "right" else 0]
        if trial.verdict == "not tried":
            raise UncheckableError(trial.reason)
        return case, trial

    def _try_both_modes(self) -> tuple[Case, Trial]:
        """One exporter traces a training model in eval mode, and the others as it is."""
        case, trial = self._try_example()
        if trial.verdict == "wrong" and self._eager.is_training:
            self._eager.as_eval, names = False, self._names
            try:
                if (attempt := self._try_example())[1].verdict == "right":
                    self._notes.append("It computes the model's training mode, not its eval mode.")
                    return attempt
            except UncheckableError:
                if not self._subject.can_record:  # so it is not known to be free of randomness
                    raise
            self._eager.as_eval, self._eager.has_drawn, self._names = True, False, names
        return case, trial

    def _given_cases(self, more: Sequence[Inputs]) -> Iterator[Case]:
        for number, inputs in enumerate(more):
            if missing := [name for name in self._names if name not in inputs.values]:
                raise ValueError(f"more_inputs[{number}] lacks the example's {missing[0]!r}")
            label, values = f"more_inputs[{number}]", [inputs.values[x] for x in self._names]
            try:
                yield Case(label, values, self._expect(inputs, {}))
            except RefusedError as error:
                yield Case(label, values, error)

    def _cases(self, example: Sequence[Any], more: Sequence[Inputs]) -> Iterator[Case]:
        shapes = [tuple(getattr(value, "shape", ())) for value in example]
        axes = DynamicAxes(self._subject.dims_for(shapes), shapes, self._subject.ranges)
        self._notes += trials.notes_on(axes)

        def reference(values: Sequence[Any]) -> _Expected:
            changes = dict(zip(self._names, map(_like, values, example), strict=True))
            return self._expect(self._inputs, changes)

        for case in trials.other_sizes(axes, example, reference):
            yield case._replace(values=list(map(_like, case.values, example)))
        yield from self._given_cases(more)

    def _locate(self, case: Case, trial: Trial) -> Fault | None:
        if not self._subject.can_record:
            self._notes.append("The place of a difference can be found only in an ONNX model.")
            return None
        inputs, changes, results = case.expected
        # Each tensor among the results, with its place among the export's outputs.
        places = [at for at, (_, value) in enumerate(results) if not isinstance(value, SCALARS)]
        if len(trial.outputs) != len(results):
            places = list(range(len(places)))
        wrong = [x for x in enumerate(places) if not trial.outputs or trial.outputs[x[1]].problem]
        try:
            theirs, ours = self._eager.record(inputs, changes), self._subject.record(case.values)
        except (RefusedError, SubjectError, UncheckableError, MemoryError) as error:
            self._notes.append(f"The place of the difference was not found: {in_brief(error)}")
            return None
        types = (np.asarray(value).dtype.name for _, value in results if hasattr(value, "dtype"))
        tolerance = Tolerance(closeness.coarsest([self._tolerance.precision, *types]))
        operation, node = locating.first_parting(theirs, ours, wrong, tolerance.rounding)
        if operation is None and node is None:
            return None
        return Fault(*(operation or Fault())[:-2], *(node or Fault())[-2:])

    def report(self, more: Sequence[Inputs]) -> CheckReport:
        example, trial = self._try_both_modes()
        done, located = [trial], (example, trial) if trial.verdict == "wrong" else None
        for case in self._cases(example.values, more) if trial.verdict != "not checked" else ():
            done.append(trial := trials.judge(case, self._compare))
            # At a small size, results are often equal by chance, which hides a fault's place.
            is_clearer = case.label == "larger" and done[0].verdict == "right"
            if trial.verdict == "wrong" and (is_clearer or not located):
                located = case, trial
        if located and not self._eager.is_steady(*located[0].expected):
            raise UncheckableError(_RANDOM)
        report = summed_up(done, f"{self._subject.runtime} agrees with eager PyTorch")
        report.fault = self._locate(*located) if located else None
        report.notes = [*self._subject.notes, *self._notes, *self._tolerance.notes()]
        return report


def _as_inputs(model: Any, given: Any) -> Inputs:
    if isinstance(given, Mapping):
        return Inputs(model, (), given)
    match given:
        case (tuple(args), dict(kwargs)):
            return Inputs(model, args, kwargs)
    return Inputs(model, given, None)


def check_inputs(
    model: Any,
    exported: Any,
    inputs: Inputs,
    more: Sequence[Inputs] = (),
    limits: tuple[float | None, float | None] = (None, None),
    method: str | None = None,
) -> CheckReport:
    """`method` names one of a `.pte` that has several."""
    with contextlib.ExitStack() as stack:
        try:
            subject = opening.subject_of(exported, method, stack)
            return _Check(Eager(model), subject, inputs, limits).report(more)
        except UncheckableError as error:
            return CheckReport("not checked", str(error))


def check(
    model: Any,
    exported: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    more_inputs: Iterable[Any] = (),
    rtol: float | None = None,
    atol: float | None = None,
) -> CheckReport:
    """Run an export beside eager PyTorch, and compare the values, shapes and dtypes of the results.

    It runs the example, then smaller and larger sizes of the export's dynamic axes, and then
    `more_inputs`. The model, the inputs and the random state are left as they were.

    Args:
        model: The module or function that was exported.
        exported: A path, or an ONNXProgram, a ModelProto, an ExecutorchProgramManager, an
            ExportedProgram or an NNAPI model, or the bytes of an ONNX model or a `.pte`.
        args: The example's positional arguments, as they were given to the exporter.
        kwargs: Its keyword arguments.
        more_inputs: Further calls. Each is a tuple of arguments, a dict of keyword arguments, or
            a pair of both.
        rtol: With `atol`: a value may be off by `atol + rtol * abs(expected)`. The default depends
            on the coarsest dtype in the model.
        atol: The default is that share of the output's root mean square.

    Returns:
        A `CheckReport`. A missing runtime or kernel, or a random model, gives "not checked".

    Raises:
        TypeError: `exported` is none of these.
        ValueError: It is a damaged file, or one of another kind.
        OSError: It cannot be read.

    Example:
        >>> torch.onnx.export(model, (x,), "model.onnx", dynamic_shapes=({0: "batch"},))
        >>> lowerkit.check(model, "model.onnx", (x,)).raise_if_not_ok()
    """
    closeness.check_limits(rtol, atol)
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not a {type(model).__name__}")
    if isinstance(more_inputs, torch.Tensor | Mapping):
        raise TypeError("more_inputs must be a list of calls, such as [(x,), (y,)]")
    more = [_as_inputs(model, given) for given in more_inputs]
    return check_inputs(model, exported, Inputs(model, args, kwargs), more, (rtol, atol))
