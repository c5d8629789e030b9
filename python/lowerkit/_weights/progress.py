"""What a terminal shows meanwhile: a bar for a long write, and a status line for a long export."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from lowerkit import settings

# A smaller write is over before tqdm is even imported.
SMALLEST_WRITE = 32 << 20
DELAY_SECONDS = 0.5


def is_shown() -> bool:
    try:
        return settings.progress_is_allowed() and sys.stderr.isatty()
    except (AttributeError, ValueError):  # stderr is absent or closed
        return False


class _Line:
    """The terminal's last line. The cursor stays at its start, so other output overwrites it."""

    def __init__(self) -> None:
        self.bars: set[object] = set()  # a bar has the line to itself
        self._lock = threading.RLock()
        self._width = 0

    def show(self, text: str) -> None:
        with self._lock, contextlib.suppress(AttributeError, OSError, ValueError):
            if (text and not self.bars and is_shown()) or (self._width and not text):
                columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                text = text[: columns - 1]
                padded, self._width = text.ljust(self._width), len(text)
                os.write(sys.stderr.fileno(), f"\r{padded}\r".encode())


# By process, because a forked child must not wait for a thread that it does not have.
_lines: dict[int, _Line] = {}


def _line() -> _Line:
    return _lines.setdefault(os.getpid(), _Line())


def erase_status() -> None:
    _line().show("")


@contextlib.contextmanager
def status_line(status: Callable[[], str]) -> Iterator[None]:
    """Shows `status()` and the time so far, from a timer thread, if the block takes long."""
    if not is_shown():
        yield
        return
    done, start, process = threading.Event(), time.perf_counter(), os.getpid()

    def tick() -> None:
        shown = ""
        while not done.wait(DELAY_SECONDS):
            if (text := status()) != shown:  # or it would draw over a debugger's prompt
                _line().show(f"lowerkit: {text}, {time.perf_counter() - start:.0f} s")
                shown = text

    timer = threading.Thread(target=tick, name="lowerkit status", daemon=True)
    with contextlib.suppress(RuntimeError):  # the export does not need the thread
        timer.start()
    try:
        yield
    finally:
        if os.getpid() == process and timer.is_alive():
            done.set()
            timer.join()
            erase_status()


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], object] | None]:
    """Gives a function to call with the bytes written so far, or None if no bar is to be shown."""
    if total < SMALLEST_WRITE or not is_shown():
        yield None
        return
    import tqdm

    printable = label if label.isprintable() else ascii(label)
    line, token = _line(), object()
    try:
        line.bars.add(token)
        erase_status()
        with tqdm.tqdm(
            desc=printable, total=total, unit="B", unit_scale=True, delay=DELAY_SECONDS, leave=False
        ) as bar:
            yield lambda written: bar.update(written - bar.n)
    finally:
        line.bars.discard(token)
