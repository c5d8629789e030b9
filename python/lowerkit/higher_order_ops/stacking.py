"""Stacks the rows' results, as they come if it can, so that they need not all stay alive."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lowerkit.errors import MapError
from lowerkit.higher_order_ops.layout import Layout, result_name, unstackable

# The most that waits to be stacked. A larger row is also past copying on one thread.
BLOCK_BYTES = 256 << 10
# A block costs C next to nothing, but torch several calls.
C_BLOCK_ROWS, TORCH_BLOCK_ROWS = 16, 128

# Lets C read a tensor's memory. Older releases of torch have none.
EXCHANGE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

# One leaf of the result, filled as the rows come: the rows not yet copied, the result, the indices
# of the rows that could not be, and what copies a block of them, unless C does.
Outlet = tuple[list[Tensor], Tensor, list[int], Callable[[Tensor, list[Tensor], int], bool] | None]
# The rows in a block, the outlets, and what to call at the end.
Plan = tuple[int, tuple[Outlet, ...], Callable[[], list[Any]]]


def stack_column(rows: list[Any], layout: Layout, index: int) -> Tensor | None:
    """All the rows of one leaf."""
    first = rows[0]
    if first is None:
        return None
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


def _is_plain(value: Any) -> bool:
    """Whether a copy of its values stands for all of it."""
    return (
        type(value) is Tensor
        and not (value.requires_grad or value.is_quantized or value.is_nested)
        and value.layout is torch.strided
    )


def _fits(row: Tensor, whole: Tensor) -> bool:
    kind = (whole.dtype, whole.device, whole.shape[1:])
    return _is_plain(row) and (row.dtype, row.device, row.shape) == kind


def _pour_block(whole: Tensor, rows: list[Tensor], start: int) -> bool:
    """Copies the rows into their places, if it can."""
    if not _fits(rows[0], whole):
        return False
    try:
        block = torch.stack(rows) if len(rows) > 1 else rows[0].unsqueeze(0)
    except RuntimeError:
        return False  # the end has every row, and can say which is at fault
    if block.dtype != whole.dtype or not _is_plain(block):
        return False
    whole[start : start + len(rows)] = block
    return True


def _finish(outlet: Outlet, layout: Layout, index: int) -> Tensor | None:
    rows, whole, late, _ = outlet
    if not late or all(_fits(row, whole) for row in rows):
        for place, row in zip(late, rows, strict=True):
            whole[place] = row
        return whole
    every_row = list(whole.unbind())
    for place, row in zip(late, rows, strict=True):
        every_row[place] = row
    return stack_column(every_row, layout, index)


def plan(
    layout: Layout, columns: Sequence[list[Any]], private: list[bool], count: int
) -> Plan | None:
    """Called after row 0. With None, every row is kept to the end.

    A leaf is private if the body cannot write to it again. C checks that for each later row too.
    """
    for index, rows in enumerate(columns):
        if rows[0] is not None and not isinstance(rows[0], (Tensor, int)):
            raise unstackable(result_name(layout, index), rows[0])
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return None
    # A dispatch mode would not see a copy that C makes.
    c_may_copy = EXCHANGE is not None and not torch._C._len_torch_dispatch_stack()
    outlets: dict[int, Outlet] = {}
    row_bytes, most_rows = 0, C_BLOCK_ROWS
    for index, rows in enumerate(columns):
        first = rows[0]
        if not (private[index] and _is_plain(first)):
            continue
        is_dense = first.is_cpu and first.is_contiguous() and not first.is_complex()
        by_c = c_may_copy and is_dense and 0 < first.nbytes <= BLOCK_BYTES
        outlets[index] = (
            rows,
            first.new_empty((count, *first.shape)),
            [],
            None if by_c else _pour_block,
        )
        most_rows = most_rows if by_c else TORCH_BLOCK_ROWS
        # A small view keeps all of its storage alive, and an expanded one grows when stacked.
        row_bytes += max(first.untyped_storage().nbytes(), first.nbytes, 1)
    if not outlets:
        return None

    def finish() -> list[Any]:
        return [
            _finish(outlets[index], layout, index)
            if index in outlets
            else stack_column(rows, layout, index)
            for index, rows in enumerate(columns)
        ]

    return min(most_rows, BLOCK_BYTES // row_bytes), tuple(outlets.values()), finish
