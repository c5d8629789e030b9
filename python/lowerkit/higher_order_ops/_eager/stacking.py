"""The part of stacking that C leaves to torch (csrc/python/map)."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad

from lowerkit.errors import MapError
from lowerkit.higher_order_ops._eager.layout import Layout, result_name, unstackable

# Rows that go to places which are not adjacent are first stacked, this many bytes at a time.
SCATTERED_BYTES = 1 << 20

_dtype_of = attrgetter("dtype")


def may_have_tangents() -> bool:
    return bool(forward_ad._current_level >= 0)


def shield() -> object | None:
    """The context in which C moves rows early, so that no function mode is asked about each.

    None means that no row may move: a copy would lose its tangent, or be of a wrapper.
    """
    if may_have_tangents() or torch._C._are_functorch_transforms_active():
        return None
    return torch._C.DisableTorchFunction()  # type: ignore[no-any-return]


def _room_for(count: int, row: Tensor) -> Tensor:
    """Allocates the output, with the strides that torch.stack gives, which keeps channels last."""
    shape = (count, *row.shape)
    if row.is_contiguous() or suggest_memory_format(row) is torch.contiguous_format:
        return row.new_empty(shape)
    order = (0, 1, *range(3, len(shape)), 2)
    return torch.empty_permuted(shape, order, dtype=row.dtype, device=row.device)


def copy_rows(
    column: list[Any], places: list[int], whole: Tensor | None, count: int
) -> Tensor | None:
    """Moves the rows at `places` from the column into the output, which it returns.

    `whole` is the output, or None if there is none yet. Returns None if the rows must stay.
    """
    start, end = places[0], places[-1] + 1
    is_run = end - start == len(places)
    rows = column[start:end] if is_run else [column[place] for place in places]
    first = rows[0]
    if first.is_quantized or first.is_nested or first.layout is not torch.strided:
        return None
    if whole is None:
        whole = _room_for(count, first)
    # A row of another type must wait: only the last row settles what it is promoted to.
    kind = (set(map(_dtype_of, rows)), first.device, first.shape)
    if kind != ({whole.dtype}, whole.device, whole.shape[1:]):
        return None
    try:  # with `out`, torch refuses rows that need a gradient
        if is_run:
            torch.stack(rows, out=whole[start:end])
            column[start:end] = [None] * len(rows)
        else:
            _scatter(column, places, whole)
    except RuntimeError:
        return None  # they stay, and the final stack says which row is at fault
    return whole


def _scatter(column: list[Any], places: list[int], whole: Tensor) -> None:
    step = max(SCATTERED_BYTES // max(whole[0].nbytes, 1), 1)
    for at in range(0, len(places), step):
        some = places[at : at + step]
        rows = [column[place] for place in some]
        whole[some] = torch.stack(rows, out=whole.new_empty(0))
    for place in places:
        column[place] = None


def stack_column(rows: list[Any], whole: Tensor | None, layout: Layout, index: int) -> Tensor:
    """Stacks all the rows of one leaf. A row that is None has already moved to `whole`."""
    if whole is not None:
        rows = [whole[place] if row is None else row for place, row in enumerate(rows)]
    first = rows[0]
    if isinstance(first, int):
        return torch.tensor(rows)
    if not isinstance(first, Tensor):
        raise unstackable(result_name(layout, index), first)
    try:
        return torch.stack(rows)
    except RuntimeError:
        _refuse_misfit(enumerate(rows), first.shape, first.device, result_name(layout, index))
        raise


def _refuse_misfit(rows: Iterable[tuple[int, Tensor]], shape: Any, device: Any, name: str) -> None:
    for row, value in rows:
        if value.shape != shape:
            found, expected = f"has shape {tuple(value.shape)}", tuple(shape)
        elif value.device != device:
            found, expected = f"is on {value.device}", device
        else:
            continue
        raise MapError(f"map: {name} {found} in row {row}, but {expected} in row 0") from None
