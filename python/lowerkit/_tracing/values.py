"""The results of a graph's nodes while it is decomposed.

A replayed call makes no tensors for its results. It makes values, and a value becomes a tensor
only when a call that stock runs takes it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node, Proxy
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode

from lowerkit._tracing import layouts
from lowerkit._tracing.fakes import FakeMaker, Storage
from lowerkit._tracing.layouts import Geometry, Layout
from lowerkit._tracing.sizes import SizeTable
from lowerkit._tracing.unrepeatable import UnrepeatableError


class Family:
    """A tensor and its views, which all see a write to any of them."""

    __slots__ = ("is_alone", "last_write", "unkeyable", "writes")

    def __init__(self, last_write: int, *, is_alone: bool) -> None:
        self.last_write = last_write  # the last node that may write to it
        self.is_alone = is_alone  # one tensor that is no view, and is not the graph's input
        self.writes = 0
        self.unkeyable: str | None = None


class Value:
    """A functional tensor. Without a layout it is only ever given to stock, for that reason."""

    __slots__ = (
        *("family", "layout", "node", "reason", "sizes", "storage", "writes_seen"),
        *("tensor", "tensor_layout"),
    )

    def __init__(self, family: Family) -> None:
        self.family = family
        self.writes_seen = family.writes
        self.layout: Layout | None = None
        self.reason = ""
        self.sizes: tuple[SymNode, ...] = ()
        self.storage: Storage | None = None
        self.node: Node | None = None
        self.tensor: Any = None
        self.tensor_layout: Layout | None = None  # replays may have moved `layout` past it

    def operands(self) -> tuple[Any, ...]:
        """For a call's key: the layout, and then the objects that a plan may use."""
        family = self.family
        if self.layout is None or family.unkeyable or self.writes_seen != family.writes:
            return ()
        return self.layout, self, family, self.storage, self.node, *self.sizes


def fake_of(tensor: Any) -> Any:
    return torch._from_functional_tensor(tensor.elem)


def write_count(tensor: Any) -> int:
    """Of the tensor and all its relatives."""
    count: int = torch._functionalize_mutation_counter(tensor.elem)
    return count


def _mark_written(tensor: Any) -> None:
    functions: Any = torch
    functions._functionalize_replace(tensor.elem, fake_of(tensor))
    functions._functionalize_commit_update(tensor.elem)
    functions._functionalize_sync(tensor.elem)


class Tensors:
    """Turns one pass's tensors into values and back. Call it inside `unobserved`."""

    def __init__(self, fake_mode: Any, functional_mode: Any, tracer: Any, table: SizeTable) -> None:
        self.fake_mode, self.tracer = fake_mode, tracer
        self._functional_mode, self._table = functional_mode, table
        self.maker = FakeMaker(fake_mode, table)
        self._layouts: dict[tuple[Any, ...], Layout] = {}

    @staticmethod
    @contextlib.contextmanager
    def unobserved() -> Iterator[None]:
        """No mode sees what happens in here, and the tracer makes no nodes for it."""
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisablePythonDispatcher(),
            proxy_tensor.disable_proxy_modes_tracing(),
        ):
            yield

    def read(self, value: Value, storages: dict[int, Storage]) -> None:
        """Brings the value up to date with its tensor. `storages` has the known ones, by id."""
        fake = fake_of(value.tensor)
        try:
            value.layout, value.sizes = self._layout_of(value.tensor)
            value.node = self._node_of(fake)
        except UnrepeatableError as error:
            value.layout, value.reason = None, str(error)
        value.tensor_layout = value.layout
        if type(fake) is FakeTensor and torch._C._has_storage(fake):
            value.storage = storages.setdefault(torch._C._storage_id(fake), Storage(None, fake))

    def _node_of(self, fake: torch.Tensor) -> Node | None:
        if self.tracer is None:
            return None
        known = self.tracer.tensor_tracker.get(fake)
        if known is None or known.constant is not None:
            raise UnrepeatableError("a constant")
        node: Node = known.proxy.node
        return node

    def _layout_of(self, tensor: Any) -> tuple[Layout, tuple[SymNode, ...]]:
        fake = fake_of(tensor)
        layouts.require_plain_fake(fake)
        if self.tracer is None:
            layouts.count_if_contiguous(fake, self._table)
        sizes: list[SymNode] = []
        fields = (
            fake.dtype,
            fake.fake_device,
            layouts.size_key(layouts.storage_size(fake)),
            tensor.elem.requires_grad,
            write_count(tensor) > 0,
            None if fake.dispatch_keys is None else fake.dispatch_keys.raw_repr(),
            layouts.read_geometry(tensor, sizes, self._table),
            layouts.read_geometry(fake, sizes, self._table),
        )
        if tensor.dtype is not fake.dtype or fake.fake_mode is not self.fake_mode:
            raise UnrepeatableError("a tensor from elsewhere")
        if fields not in self._layouts:
            self._layouts[fields] = Layout(*fields)
        return self._layouts[fields], tuple(sizes)

    def require_buildable(self, value: Value) -> None:
        """Tries, once for each layout, whether the tensor that we would make is like stock's."""
        layout = value.layout
        if layout is None:
            raise UnrepeatableError(value.reason)
        if layout.can_be_built is None:
            trial = Value(value.family)
            trial.layout, trial.sizes = layout, value.sizes
            trial.storage = Storage(layouts.storage_size(fake_of(value.tensor)))
            self._build(trial)
            layout.can_be_built = self._layout_of(trial.tensor) == (layout, value.sizes)
        if not layout.can_be_built:
            raise UnrepeatableError("an unusual layout")

    def tensor_of(self, value: Value) -> Any:
        if value.tensor is None:
            self._build(value)
            if self.tracer is not None:
                assert value.node is not None
                known = proxy_tensor._ProxyTensor(Proxy(value.node, self.tracer), None)
                self.tracer.tensor_tracker[fake_of(value.tensor)] = known
        elif value.tensor_layout is not value.layout:
            self._catch_up(value)
        return value.tensor

    def _build(self, value: Value) -> None:
        layout, sizes = value.layout, iter(value.sizes)
        assert layout is not None
        wrapper_dims = layout.wrapper.fill(sizes)
        if layout.wrapper.numel is not None:
            next(sizes)
        # A wrapper takes its sizes from what it wraps, and keeps them when that is written to.
        stand_in = self._functional(value, wrapper_dims, requires_grad=False)
        value.tensor = FunctionalTensor(stand_in, self._functional_mode)
        value.tensor.elem = self._functional(
            value, layout.fake.fill(sizes), requires_grad=layout.fake.requires_grad
        )
        if layout.was_written:
            _mark_written(value.tensor)
        if layout.inner_requires_grad:
            value.tensor.elem.requires_grad = True
        if layout.wrapper.requires_grad:
            value.tensor.requires_grad = True
        self._catch_up(value)

    def _functional(self, value: Value, dims: list[Any], *, requires_grad: bool) -> Any:
        assert value.layout is not None
        assert value.storage is not None
        meta = self.maker.meta(value.storage, value.layout.dtype, dims)
        fake = self.maker.wrap(meta, value.layout.device)
        if requires_grad:
            fake.requires_grad = True
        return torch._to_functional_tensor(fake)

    def _catch_up(self, value: Value) -> None:
        layout = value.tensor_layout = value.layout
        assert layout is not None
        if not (layout.wrapper.is_symbolic or layout.fake.is_symbolic):
            return
        sizes = iter(value.sizes)
        pairs: list[tuple[Any, Geometry]] = [
            (value.tensor, layout.wrapper),
            (fake_of(value.tensor), layout.fake),
        ]
        # Stock has asked the same of these sizes already, and added the guards that it wanted.
        with self.fake_mode.shape_env.suppress_guards():
            for tensor, geometry in pairs:
                geometry.fill(sizes)
                numel = None if geometry.numel is None else next(sizes)
                layouts.answer(tensor, geometry, numel, self._table)
