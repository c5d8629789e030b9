"""Stacks the rows' results, as they come if it can, so that they need not all stay alive."""

import sys
import weakref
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
# of the rows that could not be, and the references that a row has if the body did not keep it.
Outlet = tuple[list[Tensor], Tensor, list[int], int]
# The rows in a block, the outlets that C fills, what to call after each block, and at the end.
Plan = tuple[int, tuple[Outlet, ...], Callable[[], None] | None, Callable[[], list[Any]]]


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


def _private_columns(columns: Sequence[list[Any]]) -> list[tuple[int, int, int]]:
    """The leaves of row 0 whose memory the body cannot write to again: (index, references, bytes).

    A loop would stack the others with their last values, so they must not be copied early.
    """
    plain = [
        (index, sys.getrefcount(rows[0]), weakref.ref(rows[0]))
        for index, rows in enumerate(columns)
        if _is_plain(rows[0])
    ]
    # Once only our own aliases are left, any other user of a storage is the caller's.
    aliases: dict[Any, int] = {}
    for index, _, _ in plain:
        rows = columns[index]
        rows[0] = rows[0].detach()
        storage = rows[0].untyped_storage()
        aliases[storage] = aliases.get(storage, 0) + 1
    private = []
    for index, references, original in plain:
        storage = columns[index][0].untyped_storage()
        others = torch._C._storage_Use_Count(storage._cdata) - 1 - aliases[storage]
        # What torch cannot resize may be another library's memory.
        if not others and storage.resizable():
            private.append((index, references, storage.nbytes()))
        elif original() is not None:
            columns[index][0] = original()
    return private


def _pour_block(outlet: Outlet, start: int) -> int:
    """Copies the rows that came since `start`, or notes them as late. Returns the next start."""
    rows, whole, late, references = outlet
    fresh = rows[len(late) :]
    end = start + len(fresh)
    del rows[len(late) :]
    block = None
    if fresh and max(map(sys.getrefcount, fresh)) <= references and _fits(fresh[0], whole):
        try:
            block = torch.stack(fresh) if len(fresh) > 1 else fresh[0].unsqueeze(0)
        except RuntimeError:
            block = None  # the end has every row, and can say which is at fault
    if block is not None and block.dtype == whole.dtype and _is_plain(block):
        whole[start:end] = block
    else:
        rows += fresh
        late += range(start, end)
    return end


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


def plan(layout: Layout, columns: Sequence[list[Any]], count: int) -> Plan | None:
    """Called after row 0. With None, every row is kept to the end."""
    for index, rows in enumerate(columns):
        if rows[0] is not None and not isinstance(rows[0], (Tensor, int)):
            raise unstackable(result_name(layout, index), rows[0])
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return None
    # A dispatch mode would not see a copy that C makes.
    c_may_copy = EXCHANGE is not None and not torch._C._len_torch_dispatch_stack()
    outlets: dict[int, Outlet] = {}
    filled_by_c: list[Outlet] = []
    starts: dict[int, int] = {}
    row_bytes = 0
    for index, references, storage_bytes in _private_columns(columns):
        first = columns[index][0]
        outlets[index] = (columns[index], first.new_empty((count, *first.shape)), [], references)
        is_dense = first.is_cpu and first.is_contiguous() and not first.is_complex()
        if c_may_copy and is_dense and 0 < first.nbytes <= BLOCK_BYTES:
            filled_by_c.append(outlets[index])
        else:
            starts[index] = 0
        # A small view keeps all of its storage alive, and an expanded one grows when stacked.
        row_bytes += max(storage_bytes, first.nbytes, 1)
    if not outlets:
        return None

    def after_block() -> None:
        for index, start in starts.items():
            starts[index] = _pour_block(outlets[index], start)

    def finish() -> list[Any]:
        return [
            _finish(outlets[index], layout, index)
            if index in outlets
            else stack_column(rows, layout, index)
            for index, rows in enumerate(columns)
        ]

    block = min(TORCH_BLOCK_ROWS if starts else C_BLOCK_ROWS, BLOCK_BYTES // row_bytes)
    return block, tuple(filled_by_c), after_block if starts else None, finish
