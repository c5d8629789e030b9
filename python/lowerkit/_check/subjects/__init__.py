"""The kinds of export that can be checked, each behind the interface of `Subject`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lowerkit._check.locating import Run
from lowerkit._check.sizes import Ranges


class Slot(NamedTuple):
    """An input of the export."""

    name: str
    dtype: str  # as torch and NumPy both name it; empty for one that is not a tensor
    dims: Sequence[int | str] | None  # a dynamic axis has a name; None if the rank is unknown


class Subject:
    can_record = False
    returns_writes = False  # whether the inputs that it writes to come first among its outputs

    def __init__(self, runtime: str, slots: Sequence[Slot], precision: str = "") -> None:
        self.runtime, self.slots, self.precision = runtime, slots, precision
        self.ranges: Ranges = {}
        self.notes: list[str] = []

    def dims_for(self, shapes: Sequence[Sequence[int]]) -> list[Sequence[int | str]]:
        """The slots' dims, once the example is known. It may narrow `ranges`."""
        return [slot.dims or () for slot in self.slots]

    def run(self, values: Sequence[Any]) -> list[tuple[str, Any]]:
        """The outputs, each with its name if it has one. It raises the errors of `outcomes`."""
        raise NotImplementedError

    def record(self, values: Sequence[Any]) -> Run:
        raise NotImplementedError
