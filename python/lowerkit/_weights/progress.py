"""The progress bar of a long write."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from lowerkit import settings

# A smaller write is over before tqdm is even imported.
SMALLEST_WRITE = 32 << 20
DELAY_SECONDS = 0.5


def _stderr_is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # absent or closed
        return False


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], object] | None]:
    """Gives a function to call with the bytes written so far, or None if no bar is to be shown."""
    if total < SMALLEST_WRITE or not settings.progress_is_allowed() or not _stderr_is_terminal():
        yield None
        return
    import tqdm

    printable = label if label.isprintable() else ascii(label)
    with tqdm.tqdm(
        desc=printable, total=total, unit="B", unit_scale=True, delay=DELAY_SECONDS, leave=False
    ) as bar:
        yield lambda written: bar.update(written - bar.n)
