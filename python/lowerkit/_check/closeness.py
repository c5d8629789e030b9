"""How far two results are apart, and how far they may be."""

import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

QUANTIZED = "quantized"
# By precision, from the finest: the share of a value's size by which it may be off, and the error
# that passes at any size, since a result that cancels to zero still has its operands' rounding.
_TOLERANCES = {
    "float64": (1e-9, 1e-14),
    "float32": (2e-3, 5e-7),
    "float16": (3e-2, 1e-4),
    "bfloat16": (2e-1, 1e-4),
    QUANTIZED: (2e-1, 1e-4),
}
# float16's errors have a long tail in a deep network. So by default, this share of an output's
# values may be off by that multiple of the tolerance.
_STRAY_SHARE, _STRAY_FACTOR = 0.01, 5
# Masks fill a tensor with this value or a lower one, which says nothing of its other values.
_MASKED = -1e4
_BLOCK = 1 << 20


def coarsest(precisions: Iterable[str]) -> str:
    order = list(_TOLERANCES)
    return max(filter(order.__contains__, precisions), key=order.index, default=order[0])


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


class Tolerance(NamedTuple):
    precision: str  # the coarsest that the computation is known to use
    rtol: float | None = None
    atol: float | None = None

    def defaults_for(self, dtype: np.dtype[Any]) -> tuple[float, float]:
        return _TOLERANCES[coarsest([self.precision, dtype.name])]

    @property
    def rounding(self) -> float:
        """The relative error of a whole tensor that rounding explains. Single values vary more."""
        return max(_TOLERANCES[self.precision][0] / (20 if self.is_fine else 5), 1e-7)

    @property
    def is_fine(self) -> bool:
        return self.precision in ("float64", "float32")

    def notes(self) -> list[str]:
        is_default = self.rtol is None or self.atol is None
        return [f"The tolerance is that for {self.precision}."] * (is_default and not self.is_fine)


def check_limits(rtol: object, atol: object) -> None:
    for name, limit in ("rtol", rtol), ("atol", atol):
        if limit is not None and not (
            isinstance(limit, numbers.Real) and 0 <= float(limit) < math.inf
        ):
            raise ValueError(f"{name} must be a finite number of 0 or more, not {limit!r}")


class Difference(NamedTuple):
    """One output beside the reference's. A measure that does not apply is None."""

    name: str
    problem: str  # empty if they agree
    largest_error: float | None = None
    relative_error: float | None = None  # the norm of the errors, over that of the reference
    cosine: float | None = None
    top_agreement: float | None = None  # the share of rows with the same index of their maximum


def described(array: NDArray[Any]) -> str:
    return f"{array.dtype.name}{list(array.shape)}"


def _blocks(*arrays: NDArray[Any]) -> Iterator[list[NDArray[np.float64]]]:
    rows = [array.reshape(-1) for array in arrays]
    for start in range(0, rows[0].size, _BLOCK):
        yield [row[start : start + _BLOCK].astype(np.float64) for row in rows]


def _typical_size(expected: NDArray[Any]) -> tuple[float, float]:
    """The root mean square of the values but for a mask's, and the value of that mask."""
    lowest = min((x[np.isfinite(x)].min(initial=0) for [x] in _blocks(expected)), default=0)
    mask = lowest if lowest <= _MASKED else math.nan
    norm, count = 0.0, 0
    for [block] in _blocks(expected):
        kept = block[np.isfinite(block) & (block != mask)]
        if peak := np.abs(kept).max(initial=0):  # squares of the values themselves may overflow
            norm = math.hypot(norm, peak * np.linalg.norm(kept / peak))
        count += kept.size
    return norm / math.sqrt(max(count, 1)), mask


def _top_agreement(found: NDArray[Any], expected: NDArray[Any]) -> float | None:
    if not (found.ndim and found.size and found.shape[-1] > 1):
        return None
    return float(np.mean(found.argmax(-1) == expected.argmax(-1)))


def _example(found: NDArray[Any], expected: NDArray[Any], at: int, count: int) -> str:
    index = [int(each) for each in np.unravel_index(at, found.shape)]
    pair = (array.reshape(-1)[at] for array in (found, expected))
    got, wanted = (f"{float(x):.7g}" if is_float(found.dtype) else str(x)[:40] for x in pair)
    return f"{got} for {wanted} at {index}; {count:,} of {found.size:,} values are off"


def _measure(
    name: str, found: NDArray[Any], expected: NDArray[Any], tolerance: Tolerance
) -> Difference:
    typical, mask = _typical_size(expected)
    rtol = atol = 0.0
    if is_float(expected.dtype):
        rtol, floor = max(map(tolerance.defaults_for, (found.dtype, expected.dtype)))
        atol = max(rtol * typical, floor)
    may_stray = rtol == _TOLERANCES["float16"][0] and tolerance[1:] == (None, None)
    rtol = rtol if tolerance.rtol is None else tolerance.rtol
    atol = atol if tolerance.atol is None else tolerance.atol
    sums, largest, worst, count = np.zeros(4), 0.0, (-1.0, 0), 0
    for number, (ours, theirs) in enumerate(_blocks(found, expected)):
        is_equal = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        errors = np.where(is_equal, 0, np.nan_to_num(abs(ours - theirs), nan=np.inf, posinf=np.inf))
        is_off = (errors > atol + rtol * abs(theirs)) | np.isinf(errors)
        if is_off.any():
            at = int(np.where(is_off, errors, -1).argmax())
            worst = max(worst, (errors[at], number * _BLOCK + at), key=lambda each: each[0])
            count += int(is_off.sum())
            may_stray &= bool((errors < _STRAY_FACTOR * (atol + rtol * abs(theirs)))[is_off].all())
        largest = max(largest, errors.max())
        counts = np.isfinite(ours) & np.isfinite(theirs) & (is_off | (theirs != mask))
        a, b = ours[counts] / (typical or 1), theirs[counts] / (typical or 1)
        sums += (a - b) @ (a - b), a @ b, a @ a, b @ b
    relative = math.inf if math.isinf(largest) else sums[0] and math.sqrt(sums[0] / sums[3])
    cosine = sums[1] / math.sqrt(sums[2] * sums[3]) if sums[2] and sums[3] else None
    is_wrong = count > may_stray * _STRAY_SHARE * found.size
    problem = _example(found, expected, worst[1], count) if is_wrong else ""
    measures = largest, relative, cosine, _top_agreement(found, expected)
    return Difference(name, problem, *(x if x is None else float(x) for x in measures))


def compare(
    name: str, found: NDArray[Any], expected: NDArray[Any], tolerance: Tolerance, *, any_float: bool
) -> Difference:
    """With `any_float`, two float types may differ."""
    are_floats = is_float(found.dtype) and is_float(expected.dtype)
    is_alike = found.dtype == expected.dtype or (any_float and are_floats)
    if found.shape != expected.shape or not is_alike:
        return Difference(name, f"it is {described(found)}, and should be {described(expected)}")
    if found.dtype.kind == "c":
        found, expected = (np.stack([x.real, x.imag], -1) for x in (found, expected))
    if found.dtype.kind in "biuOSU":
        # A token id is no nearer for being large. Only `atol` applies, as to quantized integers.
        steps = math.floor(tolerance.atol or 0) if found.dtype.kind in "iu" else 0
        tolerance = tolerance._replace(rtol=0, atol=steps)
    difference = Difference(name, "")
    if found.dtype.kind not in "OSU":
        with np.errstate(all="ignore"):
            difference = _measure(name, found, expected, tolerance)
    # float64 cannot tell large integers apart.
    is_exact = not is_float(found.dtype) and not (tolerance.rtol or tolerance.atol)
    if is_exact and not difference.problem and (off := np.flatnonzero(found != expected)).size:
        return difference._replace(problem=_example(found, expected, int(off[0]), off.size))
    return difference
