"""Finds where two runs part, by their values alone.

Each run is a list of steps. A result is *matched* if the other run has an equal one anywhere. An
unmatched result proves nothing, since exporters fuse, fold and split operations. But a fault spoils
all that follows it. So it begins the longest chain of unmatched results before a wrong output.
"""

import bisect
import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowerkit._check.report import Fault

_WIDTH = 1021  # a prime, so that a tensor's rows do not line up with it
_BLOCK_ROWS = 1024
_LARGEST = 1e30
_FOR_NAN = -7e29
# The nodes of one operation follow each other within this many steps of a chain.
_NEAR = 12


class Sketch(NamedTuple):
    """A tensor in a few kilobytes, from which the distance to another can be estimated."""

    shape: tuple[int, ...]
    sums: NDArray[np.float64]
    norm: float


class Step(NamedTuple):
    sources: Sequence[int]  # the earlier steps that it reads
    result: Sketch | None  # None if it fails or is not a numeric tensor
    place: Fault
    computes: bool  # whether it works on the values of an input, and does not only rearrange them


class Run(NamedTuple):
    steps: list[Step]
    outputs: list[int | None]  # the step behind each output


@functools.cache
def _signs() -> NDArray[np.float64]:
    return np.random.default_rng(0).choice([-1.0, 1.0], _BLOCK_ROWS)


def sketch(array: object) -> Sketch | None:
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OSUc":
        return None
    flat, sums = array.reshape(-1), np.zeros(min(array.size, _WIDTH))
    for number, start in enumerate(range(0, flat.size, _WIDTH * _BLOCK_ROWS)):
        block = flat[start : start + _WIDTH * _BLOCK_ROWS].astype(np.float64)
        block = np.nan_to_num(block.clip(-_LARGEST, _LARGEST, out=block), False, _FOR_NAN)
        rows = np.pad(block, (0, -block.size % sums.size)).reshape(-1, sums.size)
        sums += np.roll(np.roll(_signs(), number)[: len(rows)] @ rows, number)
    return Sketch(array.shape, sums, float(np.linalg.norm(sums)))


class _Results:
    """The results of a run, by shape and in the order of their norms."""

    def __init__(self, steps: Iterable[Step], share: float) -> None:
        self._share = share
        self._by_shape: dict[Any, list[Sketch]] = collections.defaultdict(list)
        for result in sorted((x.result for x in steps if x.result), key=lambda each: each.norm):
            self._by_shape[result.shape].append(result)

    def has(self, wanted: Sketch) -> bool:
        alike, reach = self._by_shape[wanted.shape], wanted.norm * self._share
        low = bisect.bisect_left(alike, wanted.norm - reach, key=lambda each: each.norm)
        high = bisect.bisect_right(alike, wanted.norm + reach, key=lambda each: each.norm)
        return any(np.linalg.norm(alike[at].sums - wanted.sums) <= reach for at in range(low, high))


def _unmatched(run: Run, outputs: Iterable[int], other: _Results) -> list[int]:
    """The steps that reach these outputs through unmatched results only, from the last."""
    ends = {run.outputs[at] for at in outputs if at < len(run.outputs)}
    reached, found = set(ends), []
    for at in reversed(range(len(run.steps))):
        step = run.steps[at]
        if at in ends or (at in reached and not (step.result and other.has(step.result))):
            found.append(at)
            reached.update(step.sources)
    return found


def _shape_of(step: Step) -> tuple[int, ...] | None:
    return step.result.shape if step.result else None


def _depths(steps: Sequence[Step], unmatched: list[int], shapes: set[Any]) -> dict[int, int]:
    """For each step that counts, how many such steps the longest chain from it has.

    A view or a constant counts only if the other run has an unmatched result of its shape, or has
    failed to give one.
    """
    below: dict[int, int] = collections.defaultdict(int)
    depths = {}
    for at in unmatched:
        step, depth = steps[at], below[at]
        if step.computes or not depth or shapes & {None, _shape_of(step)}:
            depths[at] = depth = depth + 1
        for source in step.sources:
            below[source] = max(below[source], depth)
    return depths


def first_parting(
    reference: Run, subject: Run, wrong: Sequence[tuple[int, int]], share: float
) -> tuple[Fault | None, Fault | None]:
    """The place in each run. `wrong` pairs their outputs that differ."""
    runs = reference, subject
    unmatched = [
        _unmatched(run, (pair[side] for pair in wrong), _Results(runs[1 - side].steps, share))
        for side, run in enumerate(runs)
    ]
    shapes = [
        {_shape_of(run.steps[at]) for at in found}
        for run, found in zip(runs, unmatched, strict=True)
    ]
    chains = []
    for side, run in enumerate(runs):
        depths = _depths(run.steps, unmatched[side], shapes[1 - side])
        order = sorted(depths, key=lambda at: (-depths[at], at))
        chains.append([run.steps[at] for at in order[:_NEAR]])
    theirs, ours = chains
    if theirs:
        ours.sort(key=lambda step: _shape_of(step) not in (None, _shape_of(theirs[0])))
    return (theirs[0].place if theirs else None), (ours[0].place if ours else None)
