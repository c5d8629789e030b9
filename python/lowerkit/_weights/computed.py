"""Weights that are computed in runs of rows, so that the whole result is never in memory."""

import os
import weakref
from collections.abc import Iterable, Iterator
from typing import IO

from lowerkit._weights import stream, workspace

# A run is still in the core's cache when it is written.
_RUN_BYTES = 512 << 10


def runs_of_rows(rows: int, size: int) -> Iterator[slice]:
    """Cuts a result of `size` bytes along its first axis."""
    step = max(_RUN_BYTES * rows // size, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class Shelf:
    """Keeps results in a scratch file, which lasts as long as this object does."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def put(self, segments: Iterable[stream.Segment], size: int) -> stream.FileRange:
        if self._file is None:
            self._file = workspace.scratch_file(size)
            weakref.finalize(self, self._file.close).atexit = False  # a script may save at exit
        start = self._file.seek(0, os.SEEK_END)
        try:
            stream.write(self._file.fileno(), segments)
        except BaseException:
            self._file.truncate(start)
            raise
        return stream.FileRange(self._file.fileno(), start, size)
