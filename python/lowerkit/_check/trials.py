"""Picks the sets of inputs that a check runs, by asking the reference which it takes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lowerkit._check.closeness import Difference
from lowerkit._check.outcomes import RefusedError, SubjectError, UncheckableError
from lowerkit._check.report import Trial
from lowerkit._check.sizes import DIRECTIONS, DynamicAxes, Symbol

_MOST_SHOWN = 4
# When all axes cannot move at once, so many are tried one by one.
_MOST_ALONE = 6


class Case(NamedTuple):
    label: str
    values: Sequence[Any]  # for the subject's inputs, in order
    expected: Any  # the reference's result, or its RefusedError


def _sizes_of(values: Sequence[Any]) -> str:
    shapes = [str(list(shape)) for shape in dict.fromkeys(getattr(x, "shape", ()) for x in values)]
    return " ".join(shapes[:_MOST_SHOWN] + ["..."] * (len(shapes) > _MOST_SHOWN)) or "no inputs"


def other_sizes(
    axes: DynamicAxes, example: Sequence[Any], reference: Callable[[Sequence[Any]], Any]
) -> Iterator[Case]:
    """For each direction, the first sizes that the reference takes, or else its first refusal."""
    is_taken = {tuple(symbol[1] for symbol in axes.places): True}

    def first_taken(direction: str, moving: Sequence[Symbol]) -> Case | None:
        refusal = None
        for sizes in axes.choices(direction, moving):
            key = tuple(sizes[symbol] for symbol in axes.places)
            if is_taken.get(key):
                return None
            if key not in is_taken:
                values, is_taken[key] = axes.resized(example, sizes), True
                try:
                    return Case(direction, values, reference(values))
                except RefusedError as error:
                    is_taken[key] = False
                    refusal = refusal or Case(direction, values, RefusedError(str(error)))
        return refusal

    for direction in DIRECTIONS:
        if case := first_taken(direction, axes.free):
            yield case
        is_refused = case is not None and isinstance(case.expected, RefusedError)
        if is_refused or not any(axes.choices(direction, axes.free)):
            for symbol in axes.free[:_MOST_ALONE]:
                alone = first_taken(direction, [symbol])
                if alone and not (is_refused and isinstance(alone.expected, RefusedError)):
                    yield alone


def judge(case: Case, compare: Callable[[Case], Sequence[Difference]]) -> Trial:
    """`compare` runs the subject."""
    start = case.label, _sizes_of(case.values)
    try:
        if isinstance(case.expected, RefusedError):
            raise case.expected
        outputs = compare(case)
    except RefusedError as error:
        return Trial(*start, "not tried", str(error))
    except UncheckableError as error:
        return Trial(*start, "not checked", str(error))
    except SubjectError as error:
        return Trial(*start, "wrong", str(error))
    if wrong := next((output for output in outputs if output.problem), None):
        return Trial(*start, "wrong", f"output {wrong.name!r}: {wrong.problem}", outputs)
    return Trial(*start, "right", "", outputs)


def notes_on(axes: DynamicAxes) -> list[str]:
    if not axes.places:
        return ["No input has a dynamic axis, so no other size was tried."]
    empty = ", ".join(repr(name) for name, size in axes.places if not size)
    return [f"An axis that is empty in the example was not varied: {empty}."] if empty else []
