"""The exports that a script makes, as the checkers of `lowerkit run` see them."""

import contextlib
import contextvars
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from lowerkit._verify.outputs import Call

# An `ExportedProgram` has no bytes of its own, so its folder holds its facts in this file.
PROGRAM_FILE = "program.json"


@dataclasses.dataclass
class Export:
    """The record of one export. `result` and `files` are there after the user's call."""

    format: Literal["ONNX", "TOSA", "NNAPI", "program"]
    step: Literal["export", "save", "decomposition"]
    model: Any
    args: Any
    kwargs: dict[str, Any]
    call: Call
    result: Any = None
    scratch: Path = dataclasses.field(init=False)  # a folder that lasts until all have checked

    @property
    def label(self) -> str:
        destination = self.call.destination
        return f"{self.format} {self.step}" + (destination and f" to {destination}")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @functools.cached_property
    def files(self) -> Path:
        """The folder that holds the model's bytes."""
        return self.call.files(self.result, self._folder)

    @functools.cached_property
    def _folder(self) -> Path:
        return self.new_folder()


# Each is entered before an export, and left after it.
checkers: list[Callable[[Export], contextlib.AbstractContextManager[None]]] = []

_is_inside = contextvars.ContextVar("is_inside", default=False)


def is_inside() -> bool:
    """An export that is a step of another is checked as part of that one."""
    return _is_inside.get()


def run_checked(export: Export) -> Any:
    """Makes the user's call, with every checker around it."""
    with contextlib.ExitStack() as stack:
        export.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lowerkit-")))
        stack.callback(_is_inside.reset, _is_inside.set(True))
        for checker in checkers:
            stack.enter_context(checker(export))
        export.result = export.call.run(export._folder)
    return export.result
