"""A graph as the conversion sees it: steps that each compute in one float type, and their values.

A cast between floats is no step. Its result is another name for its input, and casts are put back
wherever a value's type is not the one that its reader ends up with.
"""

import dataclasses
import enum
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from lowerkit.onnx._editor.edits.scopes import Scope
from lowerkit.onnx._editor.precision import types

# The steps that are no operator. A link joins values that enter or leave a subgraph.
CONSTANT, INPUT, OUTPUT, LINK = "(constant)", "(input)", "(output)", "(link)"


class Mode(enum.IntEnum):
    """The type of a step's float values. A step only ever moves down this list."""

    TARGET = 0
    FLOAT32 = 1
    AS_IT_IS = 2


class Reason(enum.Enum):
    """Why a step does not take the new type, as the summary says it."""

    ASKED = "as asked"
    UNKNOWN = "the operator is unknown"
    UNTYPED = "the type of a value is unknown"
    TIED = "the operator reads bits, or has tensors of that type as attributes"
    LACKING = "the opset has no {target} for the operator"
    NO_KERNEL = "onnxruntime cannot run the operator in {target}"
    DEFAULT = "a weight that is also an input keeps its type, unless inputs are converted"
    QUANTIZED = "they quantize, or stand between quantized values"
    LARGE = "a constant is beyond {target}'s range"
    SMALL = "a constant would vanish in {target}"
    NORMALIZATION = "a normalization's sums may overflow or vanish"
    RESIDUAL = "they add up the residual stream between such normalizations"
    ANGLES = "they compute angles, such as positions times frequencies"
    COORDINATES = "they compute coordinates, or sample at them"
    COUNTS = "they compute counts, sizes or positions"
    BETWEEN = "they only move or compare values that stay wide"


@dataclasses.dataclass(slots=True, eq=False)
class Step:
    op: str  # empty for an operator outside the standard domain
    node: NodeProto | None = None
    mode: Mode = Mode.TARGET
    reason: Reason | None = None
    # Only values that are floats, or may be.
    uses: list["Use"] = dataclasses.field(default_factory=list)
    results: list["Value"] = dataclasses.field(default_factory=list)
    tensor: TensorProto | None = None  # of a constant
    saturates: bool = False  # whether that holds its type's lowest or highest float
    source: "Value | None" = None  # of a Cast
    type_attribute: str | None = None

    @property
    def ports(self) -> list["Use | Value"]:
        return [*self.uses, *self.results]

    def type_for(self, old: str | None, target: int) -> int:
        if self.mode is Mode.AS_IT_IS:
            return types.element(old)
        return target if self.mode is Mode.TARGET else types.FLOAT32


@dataclasses.dataclass(slots=True, eq=False)
class Value:
    scope: Scope
    name: str
    type: str | None
    step: Step
    node: NodeProto | None  # None for an input or an initializer
    uses: list["Use"] = dataclasses.field(default_factory=list)

    def new_type(self, target: int) -> int:
        return self.step.type_for(self.type, target)


class Use(NamedTuple):
    """Input `position` of a node; or with no node, that output of the scope."""

    value: Value
    type: str | None  # as it was read, which is after any casts
    step: Step
    scope: Scope
    node: NodeProto | None
    position: int
    takes_any_type: bool = False

    def new_type(self, target: int) -> int:
        if self.takes_any_type or self.type is None:
            return self.value.new_type(target)
        return self.step.type_for(self.type, target)


class Alias(NamedTuple):
    """The result of an Identity of a float, or of a cast between floats."""

    value: Value
    type: str | None
    node: NodeProto | None


@dataclasses.dataclass
class Flow:
    steps: list[Step]  # each after those that it reads, except around a loop
    values: list[Value]
    aliases: dict[Scope, dict[str, Alias]]
