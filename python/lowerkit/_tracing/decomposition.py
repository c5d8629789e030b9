"""Runs a graph for `run_decompositions`, and has torch decompose each distinct call once.

torch runs the graph twice: to learn what it aliases and mutates, and then under the tracer. Both
passes come here. docs/export.md says why a replayed call gives what stock would.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.traceback import set_current_replay_node

from lowerkit._tracing.keys import key_writer, why_unkeyable
from lowerkit._tracing.operators import QUANTIZING, SCALING, is_built_in, without_scaling
from lowerkit._tracing.plans import Plan
from lowerkit._tracing.recording import NESTED_ANNOTATION, Planner, Recording, is_same
from lowerkit._tracing.settings import unusual_setting
from lowerkit._tracing.size_nodes import SizeNodes
from lowerkit._tracing.sizes import SizeTable
from lowerkit._tracing.stock_calls import Known, StockCall
from lowerkit._tracing.unrepeatable import UnrepeatableError
from lowerkit._tracing.values import Tensors
from lowerkit._tracing.writes import NEVER, RESHAPED, Writes

_UNWATCHED = contextlib.nullcontext()


class _Call(NamedTuple):
    key: tuple[Any, ...]
    # The values, families, storages, nodes and sizes in the arguments, each once.
    operands: list[Any]
    has_scaling: bool  # as its last two operands, and not in its key


class _Facts:
    """What is known about the sizes that have hints. Plans hold while it stays the same."""

    def __init__(self, shape_env: Any, table: SizeTable) -> None:
        self._env, self._table = shape_env, table
        self._versions: Any = None
        self._facts: Any = None
        self.have_changed()

    def have_changed(self) -> bool:
        env = self._env
        if env is None:
            return False
        versions = self._table.state(env)
        if versions == self._versions:
            return False
        facts = [
            len(env.guards),
            len(env.deferred_runtime_asserts.get(None, ())),
            set(env.divisible),
        ]
        for known in (env.replacements, env.var_to_range):
            facts.append({s: fact for s, fact in known.items() if not free_unbacked_symbols(s)})
        have_changed = facts != self._facts
        self._versions, self._facts = versions, facts
        return bool(have_changed)


class Pass:
    """One run of a graph. `count` hears of each call: None if it was replayed, or else why not."""

    def __init__(
        self,
        interpreter: Any,
        tensors: Tensors,
        table: SizeTable,
        count: Callable[[str | None], None],
    ) -> None:
        self._interpreter, self._tensors, self._count = interpreter, tensors, count
        self._run_in_stock = interpreter.run_node
        self._writes = Writes(interpreter.graph)
        self._position = -1
        self._inputs = Known()
        self._facts = _Facts(tensors.fake_mode.shape_env, table)
        self._plans: dict[tuple[Any, ...], Plan | str] = {}
        self._key_of = key_writer()
        self._setting = unusual_setting()
        self._default_dtype = torch.get_default_dtype()
        self.recording: Recording | None = None
        self._size_nodes: SizeNodes | None = None
        if tensors.tracer is not None:
            self._size_nodes = tensors.tracer.symnode_tracker
            self._size_nodes.will_remove_unused = True
        self._join_attributes()

    def _join_attributes(self) -> None:
        """Tied weights are one tensor under several nodes."""
        last, groups = self._writes.last, {}  # type: ignore[var-annotated]
        for node in self._interpreter.graph.find_nodes(op="get_attr", sort=False):
            groups.setdefault(id(self._interpreter.fetch_attr(node.target)), []).append(node)
        for nodes in groups.values():
            last.update(dict.fromkeys(nodes, max(last.get(node, NEVER) for node in nodes)))

    def run_node(self, node: Node) -> Any:
        self._position += 1
        target, env = node.target, self._interpreter.env
        if target is operator.getitem and type(node.args[1]) is int:
            items: Any = env.get(node.args[0]) if isinstance(node.args[0], Node) else None
            if type(items) in (list, tuple) and "unbacked_bindings" not in node.meta:
                return items[node.args[1]]
        if not isinstance(target, torch._ops.OperatorBase):
            return self._leave_to_stock(node)
        try:
            call = self._describe(node)
        except UnrepeatableError as error:
            return self._leave_to_stock(node, str(error))
        plan = self._plans.get(call.key)
        if plan is None:
            return self._record(node, call)
        reason = plan if isinstance(plan, str) else self._misfit(plan, node, call.operands)
        if reason is not None:
            return self._leave_to_stock(node, reason)
        assert isinstance(plan, Plan)
        self._count(None)
        return self._replay(plan, node, call.operands)

    def _describe(self, node: Node) -> _Call:
        if not is_built_in(node.target):
            is_custom = isinstance(node.target, torch._ops.OpOverload)
            raise UnrepeatableError("a custom operator" if is_custom else "a higher-order operator")
        if self._setting is not None:
            raise UnrepeatableError(self._setting)
        if node.meta.get("unbacked_bindings"):
            raise UnrepeatableError("a size depends on data")
        tracked = None if self._size_nodes is None else self._size_nodes.sym_node_dict
        args = without_scaling(node.target, node.args)
        arguments, operands = self._key_of((args, node.kwargs), self._interpreter.env, tracked)
        if arguments is None:
            raise UnrepeatableError(why_unkeyable(*operands))
        annotated = tuple(node.meta["custom"] or ()) if "custom" in node.meta else None
        if has_scaling := args is not node.args:
            operands += node.args[SCALING]
        origin = node.meta.get("original_aten")  # each node has its own copy of this operator
        key = node.target, getattr(origin, "_op", origin), annotated, arguments
        return _Call(key, operands, has_scaling)

    def _misfit(self, plan: Plan, node: Node, operands: list[Any]) -> str | None:
        """A value that we make is not tied to its relatives, so none may be written to."""
        if node in self._writes.reshaped:
            return RESHAPED
        if plan.annotates and not is_same(plan.annotation, node.meta.get("custom")):
            return NESTED_ANNOTATION
        if plan.written and not all(operands[family].is_alone for family in plan.written):
            return "a write to shared memory"
        if plan.gives_views:
            if node in self._writes.returned:
                return "a view that is returned"
            last_writes = (operands[family].last_write for family in plan.viewed)
            if max(self._writes.last.get(node, NEVER), *last_writes, NEVER) > self._position:
                return "a view that is written to later"
        return None

    def _replay(self, plan: Plan, node: Node, operands: list[Any]) -> Any:
        registers = plan.new_registers(operands)
        if self._size_nodes is not None:
            tracer = self._size_nodes.tracer
            tracer.torch_fn_metadata = plan.counted
            tracer.torch_fn_counts[plan.counted] = tracer.torch_fn_counts.get(plan.counted, 0) + 1
            if plan.steps:
                with self._interpreter._set_current_node(node), set_current_replay_node(None):
                    for step in plan.steps:
                        step.run(registers, self._size_nodes)
                with self._tensors.unobserved():
                    for meta in plan.metas:
                        meta.run(registers, self._tensors.maker)
        return plan.give_result(registers, self._writes.last.get(node, NEVER))

    def _stock_call(self, node: Node) -> StockCall:
        inputs = self._inputs if node.op in ("placeholder", "get_attr") else None
        last_write, env = self._writes.last.get(node, NEVER), self._interpreter.env
        # A subclass or a tensor of `vmap` has no family, and so hides the relatives of its views.
        has_hidden_bases = any(isinstance(env[x], torch.Tensor) for x in node._input_nodes)
        if has_hidden_bases and (last := self._writes.last_to_bases[node]) > self._position:
            last_write = last
        return StockCall(self._tensors, node, last_write, inputs)

    def _leave_to_stock(self, node: Node, reason: str | None = None) -> Any:
        if reason is not None:
            self._count(reason)
        result = self._stock_call(node).run(self._interpreter, self._run_in_stock, _UNWATCHED)
        self._check_state()
        return result

    def _check_state(self) -> bool:
        """Drops the plans, and says so, if the state that they were recorded in has changed."""
        self._setting, dtype = unusual_setting(), torch.get_default_dtype()
        has_changed = self._facts.have_changed() or dtype is not self._default_dtype
        if has_changed:
            self._plans.clear()
            self._default_dtype = dtype
        return has_changed

    def _cache_size(self, node: Node) -> int:
        if id(node.target) in QUANTIZING:  # the cache also notes each that it will always pass over
            return int(FakeTensorMode.cache_misses)
        shape_env = self._tensors.fake_mode.shape_env
        return len(FakeTensorMode.cache) + (len(shape_env.fake_tensor_cache) if shape_env else 0)

    def _record(self, node: Node, call: _Call) -> Any:
        cache_size, stock_call = self._cache_size(node), self._stock_call(node)
        recording = self.recording = Recording(self._size_nodes)
        try:
            result = stock_call.run(self._interpreter, self._run_in_stock, recording.watching(node))
        finally:
            self.recording = None
        # Stock takes other steps for a call that its own cache has not seen.
        is_steady = not self._check_state() and self._cache_size(node) == cache_size
        reason = None
        if stock_call.wrote_shared_memory:
            reason = "a write to shared memory"
        elif stock_call.enlarged_storage:
            reason = "a view past the end of its storage"
        elif recording.spoiled is not None:
            reason = recording.spoiled
        elif is_steady:
            try:
                with self._tensors.unobserved():
                    planner = Planner(recording, self._tensors, call.operands)
                    plan = planner.plan(result, stock_call.changes, stock_call.known.storages)
                    if call.has_scaling:
                        planner.pass_scaling_on(node.target)
                self._plans[call.key] = plan
            except UnrepeatableError as error:
                reason = self._plans[call.key] = str(error)
        self._count(reason or FIRST_OF_ITS_KIND)
        return result


FIRST_OF_ITS_KIND = "the first of its kind"
