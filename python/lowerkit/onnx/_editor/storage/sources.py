"""The files that a loaded model still depends on."""

import contextlib
import errno
import os
import stat
import time
import weakref
from collections.abc import Iterator

from lowerkit._weights import stream

# Some systems stamp files from a clock that ticks only this often.
_CLOCK_TICK_SECONDS = 0.01
# Without O_NONBLOCK, opening a named pipe would wait for its writer.
_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


class SourceChangedError(OSError, ValueError, RuntimeError):
    """A file that holds a model's weights is no longer what it was when the model was loaded."""


def _signature(facts: os.stat_result) -> tuple[int, ...]:
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


class SourceFile:
    """It is open only while it is read, since a model may have thousands of data files."""

    def __init__(self, path: str) -> None:
        facts = os.stat(path)
        if stat.S_ISDIR(facts.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not stat.S_ISREG(facts.st_mode):
            raise ValueError(f"{path!r} is not a regular file")
        # A change within the tick of the last one would not show in the signature.
        if 0 <= (age := time.time() - facts.st_ctime) < _CLOCK_TICK_SECONDS:
            time.sleep(_CLOCK_TICK_SECONDS - age)
        self.path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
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
        """A descriptor. The file must stay unchanged until the block ends."""
        self.check()
        descriptor = os.open(self.path, _READ) if self._replaced is None else os.dup(self._replaced)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
            self.check()

    @contextlib.contextmanager
    def being_replaced(self) -> Iterator[None]:
        """Keeps the old content readable after the block has renamed a new file over it."""
        if os.name != "posix":  # elsewhere an open file cannot be replaced
            yield
            return
        descriptor = os.open(self.path, _READ)
        try:
            yield
        except BaseException:
            os.close(descriptor)
            raise
        self._replaced = descriptor
        weakref.finalize(self, os.close, descriptor)

    def part(self, offset: int, size: int) -> stream.Payload:
        def fetch() -> Iterator[stream.Segment]:
            with self.opened() as descriptor:
                yield stream.FileRange(descriptor, offset, size)

        return stream.Payload(self.path, size, fetch)


def find_data_file(model_path: str, location: str) -> SourceFile:
    """Links are followed, as a download cache needs, but never out of the model's folder."""
    folder = os.path.dirname(model_path)
    if not isinstance(location, str) or not location or "\0" in location:
        raise ValueError(f"the data location {location!r} is not a file name")
    path = os.path.join(folder, location)
    homes = os.path.realpath(folder), os.path.dirname(os.path.realpath(model_path))
    if (
        os.path.isabs(location)
        or os.pardir in os.path.normpath(location).split(os.sep)
        or not os.path.realpath(path).startswith(tuple(os.path.join(home, "") for home in homes))
    ):
        raise ValueError(f"the data location {location!r} is outside the model's folder")
    try:
        return SourceFile(path)
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "the model's data file is missing", path) from None
