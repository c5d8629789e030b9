"""Watches stock decompose one call, and writes what it did as a plan."""

import contextlib
import copy
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.sym_node import SymNode
from torch.fx.node import map_aggregate

from lowerkit._tracing import layouts, plans
from lowerkit._tracing.fakes import Storage
from lowerkit._tracing.keys import why_unkeyable
from lowerkit._tracing.operators import SCALING, is_built_in
from lowerkit._tracing.plans import Register
from lowerkit._tracing.size_nodes import Cell, SizeNodes
from lowerkit._tracing.unrepeatable import Notices, UnrepeatableError
from lowerkit._tracing.values import Tensors, Value, fake_of

NESTED_ANNOTATION = "an annotation inside another"
_NO_ORIGIN = object()
_PASSING_META = frozenset(["original_aten", "from_node", "custom"])
_RESULT_META = frozenset(["val", "tensor_meta"])
_ARGUMENT_TYPES = (int, float, str, type(None), torch.dtype, torch.device, torch.layout)


class _Origin(NamedTuple):
    """What a decomposition can change in the meta of the nodes that it makes."""

    operator: Any  # that is being decomposed
    view: Node | None  # that is being made again
    annotation: dict[str, Any] | None


def is_same(first: dict[str, Any] | None, second: dict[str, Any] | None) -> bool:
    """Values may be tensors, which `==` cannot compare."""
    if first is None or second is None:
        return first is second
    return first.keys() == second.keys() and all(first[key] is second[key] for key in first)


def _lasting(meta: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in meta.items() if key not in _PASSING_META}


class _Event(NamedTuple):
    kind: type  # the step that repeats it
    origin: Any
    cell: Any
    node: Any = None
    candidate: str | None = None
    meta_keys: frozenset[str] = frozenset()


class Recording:
    """The events of one call, in order."""

    def __init__(self, size_nodes: SizeNodes | None) -> None:
        self.size_nodes = size_nodes
        self.events: list[_Event] = []
        self.spoiled: str | None = None
        self.counted: Any = None
        self.first_origin = _Origin(_NO_ORIGIN, None, None)
        self._call_meta: dict[str, Any] = {}
        self._names_accounted_for = 0

    def _origin(self) -> _Origin:
        meta = fx_traceback.get_current_meta()
        if not is_same(_lasting(meta), _lasting(self._call_meta)):
            self.spoil("a step that we do not know")
        return _Origin(
            meta.get("original_aten", _NO_ORIGIN),
            fx_traceback.get_current_replay_node(),
            copy.copy(meta.get("custom")),
        )

    def spoil(self, reason: str) -> None:
        self.spoiled = self.spoiled or reason

    def on_track(self, cell: Cell) -> None:
        self.events.append(_Event(plans.TrackSize, None, cell))

    def on_name(self, cell: Cell) -> None:
        self._on_node(_Event(plans.NameSize, self._origin(), cell))

    def on_need(self, cell: Cell) -> None:
        """What an earlier size needs in turn is no part of this call."""
        assert self.size_nodes is not None
        self.events.append(_Event(plans.NeedSize, self._origin(), cell))
        names = self.size_nodes.namespace._used_names
        self._names_accounted_for -= len(names)
        self.size_nodes.listener = None
        try:
            cell.need()
        finally:
            self.size_nodes.listener = self
        self._names_accounted_for += len(names)

    def on_use(self, cell: Cell, node: Node) -> None:
        self.events.append(_Event(plans.UseSize, None, cell, node))

    def _on_node(self, event: _Event) -> None:
        self.events.append(event)
        self._names_accounted_for += 1

    @contextlib.contextmanager
    def watching(self, call: Node) -> Iterator[None]:
        self._call_meta, annotation = call.meta, copy.copy(call.meta.get("custom"))
        self.first_origin = _Origin(call.meta.get("original_aten", _NO_ORIGIN), None, annotation)
        sequence_number = torch.autograd._get_sequence_nr()
        is_traced = self.size_nodes is not None
        with (
            Notices() as notices,
            self._watching_tracer(call) if is_traced else contextlib.nullcontext(),
        ):
            yield
        if notices.count:
            self.spoil("a warning")
        if torch.autograd._get_sequence_nr() != sequence_number:
            self.spoil("autograd")
        if not is_same(annotation, call.meta.get("custom")):  # older releases add to it in place
            self.spoil(NESTED_ANNOTATION)

    @contextlib.contextmanager
    def _watching_tracer(self, call: Node) -> Iterator[None]:
        size_nodes = self.size_nodes
        assert size_nodes is not None
        tracer, names = size_nodes.tracer, size_nodes.namespace._used_names
        create_node = tracer.create_node
        counts = dict(tracer.torch_fn_counts)

        def watched(
            kind: str, target: Any, args: Any, kwargs: Any, name: Any = None, *rest: Any
        ) -> Any:
            is_unwatched = size_nodes.listener is not self
            node = create_node(kind, target, args, kwargs, name, *rest)
            if not is_unwatched:
                keys = frozenset(node.meta)
                self._on_node(_Event(plans.MakeNode, self._origin(), None, node, name, keys))
            return node

        self._names_accounted_for = len(names)
        size_nodes.listener, tracer.create_node = self, watched
        try:
            yield
        finally:
            size_nodes.listener = None
            del tracer.create_node
        # The tracer may know the operator by a newer object than the node does.
        self.counted = tracer.torch_fn_metadata
        counts[self.counted] = counts.get(self.counted, 0) + 1
        if self._names_accounted_for != len(names) or counts != tracer.torch_fn_counts:
            self.spoil("a step that we do not know")


class Planner:
    """Turns a recording into a plan, or raises UnrepeatableError. Use it inside `unobserved`."""

    def __init__(self, recording: Recording, tensors: Tensors, operands: list[Any]) -> None:
        self._recording, self._tensors = recording, tensors
        self._operands = operands
        self._plan = plans.Plan(len(operands), recording.first_origin.annotation, recording.counted)
        # By id. The recording and the operands keep these objects alive.
        self._registers = {id(operand): Register(at) for at, operand in enumerate(operands)}
        self._storages: dict[int, Register] = {}
        self._cells = {
            id(event.cell.out): event.cell
            for event in reversed(recording.events)
            if event.kind is plans.TrackSize
        }
        self._kept: set[Cell] = set()

    def plan(
        self, result: Any, changes: list[tuple[Value, bool]], storages: dict[int, Storage]
    ) -> plans.Plan:
        """`changes` has the operands that have changed, and whether each was written to."""
        plan = self._plan
        for key, storage in storages.items():
            if id(storage) in self._registers:
                self._storages[key] = self._registers[id(storage)]
        items = result if type(result) in (list, tuple) else [result]
        if any(item is not None and type(item) is not Value for item in items):
            raise UnrepeatableError("a result that is no tensor")
        made = [item for item in dict.fromkeys(items) if item and id(item) not in self._registers]
        for value in (*made, *(value for value, _ in changes)):
            self._keep(value.sizes)
        self._add_steps()
        for value, is_written in changes:
            self._add_value(value, is_written=is_written)
        for value in made:
            self._add_result(value)
        registers = [item and self._registers[id(item)] for item in items]
        plan.result = type(result)(registers) if items is result else registers[0]
        return plan

    def pass_scaling_on(self, target: Any) -> None:
        """Makes the finished plan's node take the last two operands as its scale and zero point."""
        steps, count = self._plan.steps, len(self._operands)
        made = [(at, step) for at, step in enumerate(steps) if type(step) is plans.MakeNode]
        if self._recording.size_nodes is not None and [x.target for _, x in made] != [target]:
            raise UnrepeatableError("a custom operator")
        for at, step in made:
            args = list(step.args)
            args[SCALING] = Register(count - 2), Register(count - 1)
            steps[at] = step._replace(args=tuple(args))

    def _new(self, made: Any) -> Register:
        register = self._registers[id(made)] = Register(self._plan.size)
        self._plan.size += 1
        return register

    def _keep(self, sizes: Any) -> None:
        """Later calls can use these sizes, so the plan keeps how each is computed."""
        pending = list(sizes)
        while pending:
            cell = self._cells.get(id(pending.pop()))
            if cell is not None and cell not in self._kept:
                self._kept.add(cell)
                pending += cell.args

    def _size(self, size: SymNode) -> Register:
        if id(size) in self._registers:
            return self._registers[id(size)]
        size_nodes = self._recording.size_nodes
        if (
            size_nodes is not None
            and size in size_nodes.sym_node_dict
            and id(size) not in self._cells
        ):
            raise UnrepeatableError("a size from another tensor")
        if type(size) is not SymNode or size._hint is None:
            raise UnrepeatableError("a size depends on data")
        register = self._new(size)
        self._plan.new_sizes.append((register, dict(vars(size))))
        return register

    def _node(self, node: Node) -> Register:
        if id(node) not in self._registers:
            raise UnrepeatableError("a node from another call")
        return self._registers[id(node)]

    def _argument(self, argument: Any) -> Any:
        if type(argument) is SymNode:
            return self._size(argument)
        if type(argument) is Node:
            return self._node(argument)
        if not isinstance(argument, (*_ARGUMENT_TYPES, torch.memory_format)):
            raise UnrepeatableError(f"an argument of type {type(argument).__name__}")
        return argument

    def _add_steps(self) -> None:
        events = self._recording.events
        for event in events:
            if event.kind is plans.UseSize or (
                event.kind is plans.TrackSize
                and (
                    id(event.cell.out) in self._registers
                    or isinstance(event.cell.out.expr, sympy.Symbol)
                )
            ):
                self._keep([event.cell.out])
        steps, origin = self._plan.steps, self._recording.first_origin
        needed: set[Cell] = set()
        for event in events:
            if event.kind is plans.NameSize and event.cell not in self._kept:
                self._take_name(event.cell)
                continue
            if event.kind is plans.NeedSize:
                if event.cell in needed:
                    continue
                needed.add(event.cell)
            if event.kind not in (plans.TrackSize, plans.UseSize) and event.origin != origin:
                if event.origin.operator is not origin.operator:
                    steps.append(plans.SetOrigin(event.origin.operator))
                if (view := event.origin.view) is not origin.view:
                    steps.append(plans.SetRenewedView(None if view is None else self._node(view)))
                if event.origin.annotation != origin.annotation:
                    self._plan.annotates = True
                    steps.append(plans.SetAnnotation(event.origin.annotation))
                origin = event.origin
            if (step := self._step(event)) is not None:
                steps.append(step)

    def _take_name(self, cell: Cell) -> None:
        steps = self._plan.steps
        earlier: tuple[str, ...] = ()
        if steps and isinstance(last := steps[-1], plans.TakeNames):
            earlier = last.candidates
            steps.pop()
        steps.append(plans.TakeNames((*earlier, cell.owner.candidate(cell.target))))

    def _step(self, event: _Event) -> plans.Step | None:
        cell = event.cell
        if event.kind is plans.TrackSize:
            if cell not in self._kept:
                return None
            args = tuple(map(self._argument, cell.args))
            return plans.TrackSize(cell.target, args, self._size(cell.out), self._new(cell))
        if event.kind is plans.NameSize:
            return plans.NameSize(self._registers[id(cell)])
        if event.kind is plans.NeedSize:
            return plans.NeedSize(self._size(cell.out))
        if event.kind is plans.UseSize:
            return self._use(self._size(cell.out), event.node)
        return self._make_node(event)

    def _use(self, size: Register, node: Node) -> plans.Step | None:
        if id(node) not in self._registers:
            return plans.UseSize(size, self._new(node))
        if plans.UseSize(size, self._registers[id(node)]) not in self._plan.steps:
            raise UnrepeatableError("two sizes have one node")
        return None

    def _make_node(self, event: _Event) -> plans.Step:
        node = event.node
        is_known = is_built_in(node.target) or node.target is operator.getitem
        if node.op != "call_function" or not is_known:
            raise UnrepeatableError("a constant" if node.op == "get_attr" else "a custom operator")
        if node.meta.keys() - event.meta_keys - _RESULT_META:
            raise UnrepeatableError("a step that we do not know")
        # This entry is made from the values of the node's inputs, which new nodes get only later.
        if "eager_input_vals" in node.meta and self._plan.metas:
            raise UnrepeatableError("a custom operator")
        args = tuple(map_aggregate(node.args, self._argument))
        kwargs = dict(map_aggregate(node.kwargs, self._argument))
        register = self._new(node)
        if "val" in node.meta:
            self._plan.metas.append(self._meta(register, node.meta))
        return plans.MakeNode(node.target, args, kwargs, event.candidate, register)

    def _meta(self, node: Register, meta: dict[str, Any]) -> plans.MetaPlan:
        val = meta["val"]
        if type(val) in (list, tuple):
            items = [None if item is None else self._fake(item) for item in val]
            return plans.MetaPlan(node, type(val)(items), None)
        return plans.MetaPlan(
            node, None if val is None else self._fake(val), meta.get("tensor_meta")
        )

    def _fake(self, fake: Any) -> plans.FakePlan:
        if not isinstance(fake, torch.Tensor):
            raise UnrepeatableError("a result that is no tensor")
        layouts.require_plain_fake(fake)
        flags = fake.is_conj(), fake.is_neg(), fake._is_zerotensor(), fake.requires_grad
        if any(flags) or fake.dispatch_keys is not None:
            raise UnrepeatableError("an unusual layout")
        dims = tuple(d if type(d) is int else self._size(d.node) for d in layouts.dims_of(fake))
        return plans.FakePlan(fake.dtype, fake.fake_device, dims, self._storage(fake))

    def _storage(self, fake: torch.Tensor) -> Register:
        key = torch._C._storage_id(fake)
        if key not in self._storages:
            size = layouts.storage_size(fake)
            layouts.size_key(size)
            self._storages[key] = Register(self._plan.size)
            self._plan.size += 1
            self._plan.new_storages.append((self._storages[key], size))
        return self._storages[key]

    def _add_result(self, value: Value) -> None:
        if not value.operands():
            raise UnrepeatableError(why_unkeyable(value))
        family = self._registers.get(id(value.family))
        if family is None:
            self._new(value.family)
        elif family < len(self._operands):
            self._plan.viewed.append(family)
        self._plan.gives_views |= not value.family.is_alone
        self._tensors.require_buildable(value)
        self._new(value)
        self._add_value(value, is_written=False)

    def _add_value(self, value: Value, *, is_written: bool) -> None:
        if value.layout is None or value.family.unkeyable:
            raise UnrepeatableError(value.family.unkeyable or value.reason)
        family = self._registers[id(value.family)]
        if is_written:
            self._tensors.require_buildable(value)
            self._plan.written.append(family)
        self._plan.values.append(
            plans.ValuePlan(
                self._registers[id(value)],
                family,
                value.family.is_alone,
                value.layout,
                tuple(map(self._size, value.sizes)),
                self._storage(fake_of(value.tensor)),
                None if value.node is None else self._node(value.node),
                is_written,
            )
        )
