"""An ExecuTorch program in a file."""

import contextlib
from collections.abc import Sequence
from typing import Any

from lowerkit._check import nesting
from lowerkit._check.runtimes.process import Runtime
from lowerkit._check.sizes import UNBOUNDED
from lowerkit._check.subjects import Slot, Subject, in_process


class PteSubject(Subject):
    """The file has only each axis's upper bound. Its manager, if given, has the symbols too."""

    returns_writes = True

    def __init__(
        self, path: str, method: str | None, manager: Any, stack: contextlib.ExitStack
    ) -> None:
        self._runtime = stack.enter_context(Runtime("pte", path, method))
        runtime, method, forms = self._runtime.call("describe")
        self._bounds = [bounds for _, bounds in forms]
        self._has_symbols = manager is not None
        slots = [
            Slot(f"input_{at}", dtype, [f"up to {bound}" for bound in bounds] if dtype else None)
            for at, (dtype, bounds) in enumerate(forms)
        ]
        ranges = {f"up to {bound}": (1, bound) for bounds in self._bounds for bound in bounds}
        if manager is not None:
            slots, declared = in_process.interface_of(manager.exported_program(method))
            for slot, bounds in zip(slots, self._bounds, strict=True):
                for name, bound in zip(map(str, slot.dims or ()), bounds, strict=False):
                    ranges[name] = declared.get(name, UNBOUNDED)[0], bound
        super().__init__(runtime, slots)
        self.ranges = ranges

    def dims_for(self, shapes: Sequence[Sequence[int]]) -> list[Sequence[int | str]]:
        if self._has_symbols:
            return super().dims_for(shapes)
        self.notes.append("In a .pte file, an axis counts as dynamic if it is below its bound.")
        return [
            [f"up to {b}" if size < b else size for size, b in zip(shape, bounds, strict=False)]
            for shape, bounds in zip(shapes, self._bounds, strict=True)
        ]

    def run(self, values: Sequence[Any]) -> list[tuple[str, Any]]:
        return [("", x) for x in self._runtime.call("run", list(map(nesting.copied, values)))]
