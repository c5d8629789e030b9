"""What a recorded call did, in a form that can be done again for other operands.

A plan works on a list of registers. The first are the call's operands, then come copies of the
sizes and storages that the call made, and the steps fill the rest with nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import traceback as fx_traceback
from torch.fx.node import map_aggregate

from lowerkit._tracing.fakes import FakeMaker, Storage, copy_of_size
from lowerkit._tracing.layouts import Layout
from lowerkit._tracing.operators import keeps_inputs
from lowerkit._tracing.plain_calls import add_call
from lowerkit._tracing.size_nodes import SizeNodes
from lowerkit._tracing.snapshots import described_like
from lowerkit._tracing.values import Family, Tensors, Value

Registers = list[Any]


class Register(int):
    """Stands for a register among arguments, where a plain int stands for itself."""

    __slots__ = ()


def _fill(template: Any, registers: Registers) -> Any:
    return map_aggregate(template, lambda x: registers[x] if type(x) is Register else x)


class SetOrigin(NamedTuple):
    """Later nodes come from decomposing this operator."""

    operator: Any

    def run(self, registers: Registers, size_nodes: SizeNodes) -> None:
        fx_traceback.get_current_meta()["original_aten"] = self.operator


class SetRenewedView(NamedTuple):
    """Later nodes make this view again, after a write to its base."""

    node: int | None

    def run(self, registers: Registers, size_nodes: SizeNodes) -> None:
        fx_traceback.current_replay_node = None if self.node is None else registers[self.node]


class SetAnnotation(NamedTuple):
    """Later nodes have this `meta["custom"]`. A decomposition that Dynamo skips adds one."""

    annotation: dict[str, Any] | None

    def run(self, registers: Registers, size_nodes: SizeNodes) -> None:
        meta = fx_traceback.get_current_meta()
        meta.pop("custom", None)
        if self.annotation is not None:
            meta["custom"] = self.annotation


class TakeNames(NamedTuple):
    """For size nodes that nothing can ever use."""

    candidates: tuple[str, ...]

    def run(self, registers: Registers, size_nodes: SizeNodes) -> None:
        size_nodes.take_names(self.candidates)


class TrackSize(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    out: int
    cell: int

    def run(self, registers: Registers, size_nodes: SizeNodes) -> None:
        args = tuple([registers[x] if type(x) is Register else x for x in self.args])
        registers[self.cell] = size_nodes.track(self.target, args, registers[self.out])


class NameSize(NamedTuple):
    cell: int

    def run(self, registers: Registers, size_nodes: SizeNodes) -> None:
        registers[self.cell].need()


class NeedSize(NamedTuple):
    """For a size among the operands, which may or may not have its name yet."""

    size: int

    def run(self, registers: Registers, size_nodes: SizeNodes) -> None:
        size_nodes.sym_node_dict[registers[self.size]].need()


class UseSize(NamedTuple):
    size: int
    node: int

    def run(self, registers: Registers, size_nodes: SizeNodes) -> None:
        registers[self.node] = size_nodes.sym_node_dict[registers[self.size]].force().node


class MakeNode(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    candidate: str | None
    node: int

    def run(self, registers: Registers, size_nodes: SizeNodes) -> None:
        args, kwargs = _fill(self.args, registers), _fill(self.kwargs, registers)
        tracer = size_nodes.tracer
        if not keeps_inputs(self.target):
            registers[self.node] = add_call(tracer, self.target, args, kwargs, self.candidate)
            return
        with Tensors.unobserved():
            registers[self.node] = add_call(tracer, self.target, args, kwargs, self.candidate)


_Setting = SetOrigin | SetRenewedView | SetAnnotation
Step = _Setting | TakeNames | TrackSize | NameSize | NeedSize | UseSize | MakeNode


@dataclass(slots=True)
class FakePlan:
    """A tensor in a node's `meta["val"]`."""

    dtype: torch.dtype
    device: torch.device
    dims: tuple[int, ...]
    storage: int

    def build(self, registers: Registers, maker: FakeMaker) -> torch.Tensor:
        dims = [torch.SymInt(registers[x]) if type(x) is Register else x for x in self.dims]
        return maker.wrap(maker.meta(registers[self.storage], self.dtype, dims), self.device)


class MetaPlan(NamedTuple):
    node: int
    val: FakePlan | Sequence[FakePlan | None] | None
    tensor_meta: Any

    def run(self, registers: Registers, maker: FakeMaker) -> None:
        meta, val = registers[self.node].meta, self.val
        if isinstance(val, FakePlan):
            fake = meta["val"] = val.build(registers, maker)
            meta["tensor_meta"] = described_like(self.tensor_meta, fake)
        elif val is None:
            meta["val"] = None
        else:
            meta["val"] = type(val)([x and x.build(registers, maker) for x in val])  # type: ignore[call-arg]


@dataclass(slots=True)
class ValuePlan:
    """A result, or an operand as the call leaves it."""

    value: int
    family: int
    is_alone: bool
    layout: Layout
    sizes: tuple[int, ...]
    storage: int
    node: int | None
    is_written: bool = False

    def run(self, registers: Registers, last_write: int) -> None:
        value = registers[self.value]
        if value is None:
            family = registers[self.family]
            if family is None:
                family = registers[self.family] = Family(last_write, is_alone=self.is_alone)
            else:
                family.is_alone = False
            value = registers[self.value] = Value(family)
        elif self.is_written:
            value.tensor = None
        value.layout = self.layout
        value.sizes = tuple([registers[size] for size in self.sizes])
        value.storage = registers[self.storage]
        value.node = None if self.node is None else registers[self.node]


@dataclass(slots=True)
class Plan:
    size: int  # of the registers
    annotation: dict[str, Any] | None  # the recorded call's own
    counted: Any  # the function that the tracer counts the call under
    new_sizes: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    new_storages: list[tuple[int, Any]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    metas: list[MetaPlan] = field(default_factory=list)
    values: list[ValuePlan] = field(default_factory=list)
    result: Any = None
    # What decides whether the plan fits a call, besides the key.
    viewed: list[int] = field(default_factory=list)  # the families that get a new view
    written: list[int] = field(default_factory=list)  # the families that are written to
    gives_views: bool = False
    annotates: bool = False

    def new_registers(self, operands: list[Any]) -> Registers:
        registers = operands + [None] * (self.size - len(operands))
        for register, fields in self.new_sizes:
            registers[register] = copy_of_size(fields)
        for register, byte_count in self.new_storages:
            registers[register] = Storage(byte_count)
        return registers

    def give_result(self, registers: Registers, last_write: int) -> Any:
        for value in self.values:
            value.run(registers, last_write)
        if isinstance(self.result, list | tuple):
            return type(self.result)(None if x is None else registers[x] for x in self.result)
        return None if self.result is None else registers[self.result]
