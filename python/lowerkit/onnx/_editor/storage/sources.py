"""The files that a loaded model still depends on."""

import contextlib
import errno
import os
import stat
import time
import weakref
from collections.abc import Iterator

from lowerkit._weights import paths, stream, workspace

# Some systems stamp files from a clock that ticks only this often.
_CLOCK_TICK_SECONDS = 0.01
# Without O_NONBLOCK, opening a named pipe would wait for its writer.
_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


class SourceChangedError(OSError, ValueError, RuntimeError):
    """A file that holds a model's weights is no longer what it was when the model was loaded."""


def _signature(facts: os.stat_result) -> tuple[int, ...]:
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


class SourceFile:
    """A file that holds weights of a loaded model, and must not change meanwhile.

    It is open only while it is read, since a model may have thousands of data files.
    """

    def __init__(self, path: str) -> None:
        facts = os.stat(path)
        if stat.S_ISDIR(facts.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not stat.S_ISREG(facts.st_mode):
            raise ValueError(f"{path!r} is not a regular file")
        # A change within the tick of the last one would not show in the signature.
        if 0 <= (age := time.time() - facts.st_ctime) < _CLOCK_TICK_SECONDS:
            time.sleep(_CLOCK_TICK_SECONDS - age)
        self.path = paths.anchored(path)
        self.size = facts.st_size
        self._signature = _signature(facts)
        self._replaced: int | None = None

    @property
    def is_replaced(self) -> bool:
        return self._replaced is not None

    def check(self) -> None:
        try:
            if self._replaced is None:
                same = _signature(os.stat(self.path)) == self._signature
            else:  # losing its name has changed its ctime
                same = _signature(os.fstat(self._replaced))[:-1] == self._signature[:-1]
        except FileNotFoundError:
            same = False
        if not same:
            raise SourceChangedError(f"{self.path!r} has changed since the model was loaded")

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """Gives a descriptor, and raises if the file has changed by the end of the block."""
        self.check()
        descriptor = os.open(self.path, _READ) if self._replaced is None else os.dup(self._replaced)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
            self.check()

    def _copy(self) -> int:
        with workspace.scratch_file(self.size) as file:
            stream.write(file.fileno(), [self.part(0, self.size)])
            return os.dup(file.fileno())

    @contextlib.contextmanager
    def being_replaced(self, *, is_overwritten: bool) -> Iterator[None]:
        """Keeps the old content readable after the block has put new content in its place."""
        if os.name != "posix":  # elsewhere an open file cannot be replaced
            yield
            return
        descriptor = self._copy() if is_overwritten else os.open(self.path, _READ)
        try:
            signature = _signature(os.fstat(descriptor))
            self.check()
            yield
        except BaseException:
            os.close(descriptor)
            raise
        self._replaced, self._signature = descriptor, signature
        weakref.finalize(self, os.close, descriptor)

    def part(self, offset: int, size: int) -> stream.Payload:
        def fetch() -> Iterator[stream.Segment]:
            with self.opened() as descriptor:
                yield stream.FileRange(descriptor, offset, size)

        return stream.Payload(self.path, size, fetch)
