"""The exports that a script makes, as the checkers of `lowerkit run` see them."""

import contextlib
import contextvars
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from lowerkit._verify.outputs import Call

# An `ExportedProgram` has no bytes of its own, so its folder holds its facts in this file.
PROGRAM_FILE = "program.json"


@dataclasses.dataclass
class Export:
    """The record of one export. `result` and `files` are there after the user's call."""

    format: Literal["ONNX", "TOSA", "NNAPI", "ExecuTorch .pte", "program", "Edge program"]
    step: str  # as a message names it: "export", "save", "decomposition" or "from to_edge"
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

_running: contextvars.ContextVar[str | None] = contextvars.ContextVar("running", default=None)


def running_format() -> str | None:
    """That of the export which is being checked. Its steps are checked as part of it."""
    return _running.get()


@contextlib.contextmanager
def as_a_step_of(export_format: str) -> Iterator[None]:
    """The checkers do not see the exports of this block."""
    token = _running.set(export_format)
    try:
        yield
    finally:
        _running.reset(token)


def run_checked(export: Export) -> Any:
    """Makes the user's call, with every checker around it."""
    with contextlib.ExitStack() as stack:
        export.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lowerkit-")))
        stack.enter_context(as_a_step_of(export.format))
        for checker in checkers:
            stack.enter_context(checker(export))
        export.result = export.call.run(export._folder)
    return export.result
