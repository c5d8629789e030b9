"""The graph nodes that compute sizes, made only when something uses them.

While it decomposes, torch traces all arithmetic on sizes, and later removes the nine nodes in ten
that nothing uses. They still take names, and so decide the names of the nodes that stay. Here such
a node takes its name and its place at the same moment as in stock, and is made on demand.
"""

import contextlib
import copy
import functools
import itertools
from typing import Any, NamedTuple, Protocol

import sympy
import torch
from torch.fx import Node, Proxy
from torch.fx import traceback as fx_traceback
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode

from lowerkit import _C

SYMBOLIC_TYPES = {int: torch.SymInt, bool: torch.SymBool, float: torch.SymFloat}
_WRAPPERS = tuple(SYMBOLIC_TYPES.values())
_aten = torch.ops.aten


def wrapped(size: SymNode) -> Any:
    return SYMBOLIC_TYPES[size.pytype](size)


class Listener(Protocol):
    """Hears what happens to size nodes during one call."""

    def spoil(self, reason: str) -> None: ...
    def on_track(self, cell: "Cell") -> None: ...
    def on_name(self, cell: "Cell") -> None: ...
    def on_need(self, cell: "Cell") -> None: ...
    def on_use(self, cell: "Cell", node: Node) -> None: ...


class _Place(NamedTuple):
    """Where and how stock would have made a node."""

    name: str
    after: Node
    serial: int
    meta: dict[str, Any]
    sequence_number: int


class Cell:
    """How to compute one size. It is first unnamed, then has a place, and at last is a node."""

    __slots__ = ("args", "inputs", "listener", "out", "owner", "place", "proxy", "target")

    def __init__(
        self, owner: "SizeNodes", target: Any, args: tuple[Any, ...], out: SymNode
    ) -> None:
        self.owner, self.target, self.args, self.out = owner, target, args, out
        self.listener = owner.listener
        self.inputs: list[Any] = []
        self.place: _Place | None = None
        self.proxy: Proxy | None = None

    def need(self) -> None:
        """Does what stock does when the size is used, short of making nodes."""
        listener = self.owner.listener
        if listener is not None and listener is not self.listener:
            listener.on_need(self)
        elif self.place is None and self.proxy is None:
            self.take_place()

    def take_place(self) -> None:
        owner = self.owner
        if self.out in owner.being_placed:  # a circle, for which stock has its own error
            proxy_tensor._compute_proxy(owner.tracer, self.target, (), wrapped(self.out))
        owner.being_placed.add(self.out)
        try:
            self.inputs = [owner.needed(x) if type(x) is SymNode else x for x in self.args]
        finally:
            owner.being_placed.discard(self.out)
        self.place = owner.next_place(self.target)
        if owner.listener is not None:
            owner.listener.on_name(self)
        if not (owner.will_remove_unused and _has_own_origin(self.place.meta)):
            self._build(is_late=False)

    def force(self) -> Proxy:
        """The tracer calls this for a size that is a node's argument."""
        self.need()
        proxy = self._build(is_late=True)
        if self.owner.listener is not None:
            self.owner.listener.on_use(self, proxy.node)
        return proxy

    def _build(self, *, is_late: bool) -> Proxy:
        if self.proxy is None:
            assert self.place is not None
            args = tuple(
                arg._build(is_late=True).node if isinstance(arg, Cell) else arg
                for arg in self.inputs
            )
            node = self.owner.create_node(self.target, args, self.place, is_late=is_late)
            node.meta["val"] = wrapped(self.out)
            self.proxy = Proxy(node, self.owner.tracer)
        return self.proxy


class _StockCell(Cell):
    """A size that stock's code has registered, with its own way to make the node."""

    __slots__ = ()

    def take_place(self) -> None:
        self.proxy = self.target.force()


def _has_own_origin(meta: dict[str, Any]) -> bool:
    """Whether a node's meta comes from this alone, and not from the tracer's passing state."""
    return bool(
        meta.get("stack_trace")
        and meta.get("nn_module_stack") is not None
        and "torch_fn" in meta
        and fx_traceback.has_preserved_node_meta()
        and fx_traceback.get_current_replay_node() is None
    )


class SizeNodes(proxy_tensor._SymNodeDict):  # type: ignore[misc]
    """Takes the place of a tracer's table from sizes to the nodes that compute them."""

    def __init__(self, tracer: Any) -> None:
        self.tracer = tracer
        self.listener: Listener | None = None
        self.sym_node_dict: dict[Any, Any] = {
            size: _StockCell(self, thunk, (), size)
            for size, thunk in tracer.symnode_tracker.sym_node_dict.items()
        }
        # Only then may a node wait, since it might never be made.
        self.will_remove_unused = False
        self.being_placed: set[SymNode] = getattr(tracer, "symnodes_being_forced", set())
        self.namespace = tracer.graph._graph_namespace
        self.take_names = functools.partial(
            _C.take_names, self.namespace, self.namespace._used_names, self.namespace._base_count
        )
        self._serials = itertools.count()
        self._late_serials: dict[Node, int] = {}
        self._candidates: dict[Any, str] = {}

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(value, Cell):
            value = _StockCell(self, value, (), key.node)
            if self.listener is not None:
                self.listener.spoil("a result that is no tensor")
        self.sym_node_dict[key.node] = value

    def get(self, key: Any, default: Any = None) -> Any:
        cell = self.sym_node_dict.get(key.node)
        if cell is None and self.listener is not None:
            self.listener.spoil("a size has no known origin")
        return default if cell is None else cell

    def track(self, target: Any, args: tuple[Any, ...], out: SymNode) -> Cell:
        """Notes that `target(*args)` gives the size, unless it has an origin already."""
        cell = Cell(self, target, args, out)
        if isinstance(out.expr, sympy.Symbol):  # the tracer also lists these by their symbol
            proxy_tensor.set_proxy_slot(wrapped(out), self.tracer, cell)
        else:
            self.sym_node_dict.setdefault(out, cell)
        if self.listener is not None:
            self.listener.on_track(cell)
        return cell

    def track_arithmetic(self, target: Any, args: tuple[Any, ...], out: Any) -> None:
        operands = tuple(arg.node if isinstance(arg, _WRAPPERS) else arg for arg in args)
        cell = self.track(target, operands, out.node)
        if not self.tracer.enable_thunkify:
            cell.take_place()

    def track_dimensions(self, tensor: torch.Tensor, node: Node) -> None:
        """Notes that each new size of the tensor can be read from its node."""
        for target, dims in (
            (_aten.sym_size.int, tensor.shape),
            (_aten.sym_stride.int, tensor.stride()),
        ):
            for axis, size in enumerate(dims):
                self._track_dimension(target, (node, axis), size)
        self._track_dimension(_aten.sym_numel.default, (node,), tensor.numel())
        self._track_dimension(_aten.sym_storage_offset.default, (node,), tensor.storage_offset())

    def _track_dimension(self, target: Any, args: tuple[Any, ...], size: Any) -> None:
        if type(size) is not int and size.node not in self.sym_node_dict:
            self.track(target, args, size.node)

    def needed(self, size: SymNode) -> Cell | Node:
        cell = self.sym_node_dict.get(size) or proxy_tensor.get_proxy_slot(
            wrapped(size), self.tracer
        )
        if not isinstance(cell, Cell):
            return cell.force().node
        cell.need()
        return cell

    def candidate(self, target: Any) -> str:
        """What the names of this function's nodes begin with."""
        if target not in self._candidates:
            self._candidates[target] = self.tracer.graph._target_to_str(target).replace(".", "_")
        return self._candidates[target]

    def next_place(self, target: Any) -> _Place:
        meta = dict(fx_traceback.get_current_meta())
        if "custom" in meta:  # which `annotate` changes in place
            meta["custom"] = copy.copy(meta["custom"])
        return _Place(
            self.take_names((self.candidate(target),)),
            self.tracer.graph._root.prev,
            next(self._serials),
            meta,
            torch.autograd._get_sequence_nr(),
        )

    def create_node(self, target: Any, args: Any, place: _Place, *, is_late: bool) -> Node:
        counts = self.namespace._base_count
        base = self.candidate(target)
        count = counts[base]
        self.namespace._used_names.remove(place.name)
        if is_late:
            node = self._create_late(target, args, place)
        else:
            node = self._create(target, args, place.name)
        counts[base] = count
        self._late_serials[node] = place.serial
        return node

    def _create(self, target: Any, args: Any, name: str) -> Node:
        tracer = self.tracer  # through its class, which a recording does not watch
        node: Node = type(tracer).create_node(tracer, "call_function", target, args, {}, name)
        return node

    def _create_late(self, target: Any, args: Any, place: _Place) -> Node:
        after = place.after
        while self._late_serials.get(after.next, place.serial) < place.serial:
            after = after.next
        is_preserving = fx_traceback.has_preserved_node_meta()
        with (
            contextlib.nullcontext() if is_preserving else fx_traceback.preserve_node_meta(),
            fx_traceback.set_current_replay_node(None),
            self.tracer.graph.inserting_after(after),
        ):
            meta = fx_traceback.get_current_meta()
            present = dict(meta)
            try:
                meta.clear()
                meta.update(place.meta)
                node = self._create(target, args, place.name)
            finally:
                meta.clear()
                meta.update(present)
        if "seq_nr" in node.meta:
            node.meta["seq_nr"] += place.sequence_number - torch.autograd._get_sequence_nr()
        for source in node.all_input_nodes:
            users = source.users
            for user in [user for user in users if user > node]:
                users[user] = users.pop(user)  # stock lists users in the order of their making
        return node
