"""Runs a node with stock's interpreter, and reads its effects back into values."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node

from lowerkit._tracing.fakes import Storage
from lowerkit._tracing.values import Family, Tensors, Value, fake_of, write_count
from lowerkit._tracing.writes import RESHAPED, reshapes_in_place

_SCALARS = (int, float, type(None), torch.SymInt, torch.SymFloat, torch.SymBool)


class _Before(NamedTuple):
    fake: torch.Tensor
    write_count: int
    shown: tuple[Any, ...]
    had_caught_up: bool


def _shown(value: Value) -> tuple[Any, ...]:
    return value.layout, value.sizes, value.storage, value.node


class Known:
    """Tensors that have values, by the id of each thing that a result could share with one."""

    def __init__(self) -> None:
        self.by_wrapper: dict[int, Value] = {}
        self.by_fake: dict[int, Value] = {}
        self.by_memory: dict[int, Value] = {}
        self.storages: dict[int, Storage] = {}

    def add(self, value: Value) -> None:
        self.by_wrapper[id(value.tensor)] = value
        self.by_memory[torch._C._storage_id(value.tensor.elem)] = value
        twin = self.by_fake.setdefault(id(fake_of(value.tensor)), value)
        if twin is not value:  # the tracer has one node for both, which either may change
            twin.family.unkeyable = value.family.unkeyable = "two tensors are traced as one"


class StockCall:
    """One node's run. For the graph's inputs, `known` lasts from one of them to the next."""

    def __init__(self, tensors: Tensors, node: Node, last_write: int, known: Known | None) -> None:
        self._tensors, self._node, self._last_write = tensors, node, last_write
        self._is_input = known is not None
        self._before: dict[Value, _Before] = {}
        self._is_understood = True
        self.known = known or Known()
        # The arguments that the call has changed, and whether it has written to each.
        self.changes: list[tuple[Value, bool]] = []
        self.wrote_shared_memory = False
        self.enlarged_storage = False

    def run(
        self,
        interpreter: Any,
        run_node: Callable[[Node], Any],
        watch: contextlib.AbstractContextManager[None],
    ) -> Any:
        values = interpreter.env
        with self._tensors.unobserved():
            tensors = {source: self._give(values[source]) for source in self._node.all_input_nodes}
        interpreter.env = tensors
        try:
            with watch:
                result = run_node(self._node)
        finally:
            interpreter.env = values
        if self._node.op == "output":
            return result
        with self._tensors.unobserved():
            self._read_arguments(result)
            result = self._take(result)
        self._give_up_on_arguments()
        return result

    def _give(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(self._give, item))
        if type(item) is not Value:
            self._is_understood &= isinstance(item, _SCALARS)
            return item
        tensor = self._tensors.tensor_of(item)
        fake = fake_of(tensor)
        had_caught_up = item.writes_seen == item.family.writes
        self._before[item] = _Before(fake, write_count(tensor), _shown(item), had_caught_up)
        if item.storage is not None:
            self.known.storages[torch._C._storage_id(fake)] = item.storage
        return tensor

    def _read_arguments(self, result: Any) -> None:
        writes = {v: write_count(v.tensor) - old.write_count for v, old in self._before.items()}
        for family in {value.family for value, count in writes.items() if count}:
            family.writes += 1
            self.wrote_shared_memory |= not family.is_alone
        for value, before in self._before.items():
            # A view catches up with the writes to its family by getting another fake tensor.
            is_renewed = fake_of(value.tensor) is not before.fake
            is_target = writes[value] == 1 and value.tensor is result
            if is_renewed and (not writes[value] or (is_target and before.had_caught_up)):
                value.writes_seen = value.family.writes
            elif writes[value]:
                self.wrote_shared_memory = True
            self._tensors.read(value, self.known.storages)
            self.known.add(value)
            if not is_renewed and (old := before.shown[0]) and value.layout:
                self.enlarged_storage |= old.storage_size != value.layout.storage_size
            if writes[value] or _shown(value) != before.shown:
                self.changes.append((value, bool(writes[value])))
                if not writes[value] and value.node is not before.shown[-1] and not is_renewed:
                    value.family.unkeyable = "two tensors are traced as one"

    def _take(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(self._take, item))
        if type(item) is not FunctionalTensor or not torch._C._has_storage(item.elem):
            self._is_understood &= isinstance(item, _SCALARS)
            return item
        value = self.known.by_wrapper.get(id(item))
        if value is None:
            value = self._new_value(item)
        if self._is_input:
            value.family.last_write = max(value.family.last_write, self._last_write)
        return value

    def _new_value(self, tensor: Any) -> Value:
        relative = self.known.by_memory.get(torch._C._storage_id(tensor.elem))
        is_base = torch._is_functional_tensor_base(tensor.elem)
        if relative is None:
            is_alone = (
                not self._is_input
                and is_base
                and self._node.target is not torch.ops.aten.dropout.default  # export freezes it
            )
            value = Value(Family(self._last_write, is_alone=is_alone))
        else:
            relative.family.is_alone = False
            value = Value(relative.family)
        # torch takes a new view for one that has seen no write. And a decomposition may fill its
        # result through views, which torch applies when the result is next used.
        if write_count(tensor):
            value.writes_seen = -1
        value.tensor = tensor
        self._tensors.read(value, self.known.storages)
        self.known.add(value)
        return value

    def _give_up_on_arguments(self) -> None:
        """Where memory may now be shared in a way that families do not show."""
        if reshapes_in_place(self._node):
            reason = RESHAPED
        elif not self._is_understood:
            reason = "a tensor subclass or a constant"
        else:
            return
        for value in self.known.by_wrapper.values() if not self._is_input else ():
            value.family.is_alone = False
            if value.family.last_write >= 0:
                value.family.unkeyable = reason
