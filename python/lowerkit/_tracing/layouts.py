"""All that a traced call can see of a tensor, and how to make a tensor that shows the same.

A tensor with symbolic sizes computes its number of elements and its contiguity when it is first
asked, and the tracer sees that arithmetic. So what it has computed is part of its layout.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.sym_node import SymNode

from lowerkit._tracing.sizes import SizeTable
from lowerkit._tracing.unrepeatable import UnrepeatableError

_aten = torch.ops.aten

# Whether a mode would see us read a tensor. The tracer's own counts the reads, down to `.shape`,
# and names nodes after the counts. So only stock's code may then read one.
is_overheard = torch._C._is_torch_function_mode_enabled


class _WouldComputeError(Exception):
    pass


def _refuse_arithmetic(_: Any) -> None:
    raise _WouldComputeError


def _is_contiguous(form: torch.memory_format) -> Callable[[torch.Tensor], Any]:
    return lambda tensor: tensor.is_contiguous(memory_format=form)


def _has_strides_like(form: torch.memory_format) -> Callable[[torch.Tensor], Any]:
    return lambda tensor: _aten.is_strides_like_format.default(tensor, form)


# What a tensor computes once, with the ranks at which that takes arithmetic. Some of these ask
# the ones before them.
_QUESTIONS: tuple[tuple[Callable[[torch.Tensor], Any], tuple[int, ...] | None], ...] = (
    (torch.Tensor.numel, None),
    (torch.Tensor.is_contiguous, None),
    (_is_contiguous(torch.channels_last), (4, 5)),
    (_is_contiguous(torch.channels_last_3d), (5,)),
    (_has_strides_like(torch.channels_last), (4, 5)),
    (_has_strides_like(torch.channels_last_3d), (5,)),
    (_aten.is_non_overlapping_and_dense.default, None),
)
_NUMEL, CONTIGUITY = 1, 2  # their bits


def size_key(size: Any) -> Any:
    """Equal for two sizes that behave alike. A plain number is its own key."""
    if type(size) is int:
        return size
    node = size.node
    if type(node) is not SymNode or node._hint is None:
        raise UnrepeatableError("a size depends on data")
    return node._expr, node.constant, node._optimized_summation


class Geometry(NamedTuple):
    """One tensor's part of a layout."""

    dims: tuple[Any, ...]  # the keys of its sizes, its strides and its offset
    numel: Any  # the key, if it is symbolic and has been computed
    answered: int  # a bit for each of _QUESTIONS
    is_symbolic: bool
    requires_grad: bool
    dispatch_keys: int

    def fill(self, sizes: Iterator[SymNode]) -> list[Any]:
        return [dim if type(dim) is int else torch.SymInt(next(sizes)) for dim in self.dims]


@dataclass(eq=False, slots=True)
class Layout:
    """A functional tensor: a wrapper around a fake tensor. Equal layouts are one object."""

    dtype: torch.dtype
    device: torch.device
    storage_size: Any
    inner_requires_grad: bool
    was_written: bool  # torch then traces each view of it twice
    source_keys: int | None  # of the real tensor that a fake one stands for
    wrapper: Geometry
    fake: Geometry
    can_be_built: bool | None = None


def dims_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (*tensor.shape, *tensor.stride(), tensor.storage_offset())


def storage_size(fake: torch.Tensor) -> Any:
    return fake.untyped_storage().nbytes()


def require_plain_fake(fake: Any) -> None:
    if type(fake) is not FakeTensor:
        raise UnrepeatableError("a tensor subclass")
    if fake.layout is not torch.strided or fake.is_quantized or fake.is_nested:
        raise UnrepeatableError("a tensor that is not dense")
    if fake.constant is not None:
        raise UnrepeatableError("a constant")


def read_geometry(tensor: torch.Tensor, sizes: list[SymNode], table: SizeTable) -> Geometry:
    """Adds the tensor's symbolic sizes to the list. The tensor computes nothing new."""
    dims = dims_of(tensor)
    is_symbolic = tensor._has_symbolic_sizes_strides
    answered, numel = 0, None
    if is_symbolic:
        keys = tuple(map(size_key, dims))
        sizes += [dim.node for dim in dims if type(dim) is not int]
        dims, answered = keys, _answered(tensor, table)
        if answered & _NUMEL and type(count := tensor.numel()) is not int:
            numel = size_key(count)
            sizes.append(count.node)
    keys_set = torch._C._dispatch_keys(tensor).raw_repr()
    return Geometry(dims, numel, answered, is_symbolic, tensor.requires_grad, keys_set)


def count_if_contiguous(fake: torch.Tensor, table: SizeTable) -> None:
    """Ours must count its elements to learn that it is contiguous, and one of `empty` need not.
    The tracer counts those of each result anyway, so nobody can tell if this comes first."""
    if fake._has_symbolic_sizes_strides and _answered(fake, table) & CONTIGUITY:
        fake.numel()


def _answered(tensor: torch.Tensor, table: SizeTable) -> int:
    answered, rank = 0, tensor.dim()
    table.script = _refuse_arithmetic
    try:
        for bit, (ask, ranks) in enumerate(_QUESTIONS):
            if ranks is None or rank in ranks:
                try:
                    ask(tensor)
                except _WouldComputeError:
                    continue
                answered |= 1 << bit
    finally:
        table.script = None
    return answered


def answer(
    tensor: torch.Tensor, geometry: Geometry, numel: SymNode | None, table: SizeTable
) -> None:
    """Makes the tensor compute what the geometry has computed, with this very `numel`."""
    if numel is not None:
        table.script = lambda operation: numel if operation is operator.mul else None
        try:
            tensor.numel()
        finally:
            table.script = None
    for bit, (ask, _) in enumerate(_QUESTIONS):
        if geometry.answered >> bit & 1:
            ask(tensor)
