"""Keeps Python's cycle collector from walking, again and again, objects that are still in use."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the cycle collector off for a block.

    It is for work whose many small objects all live to its end. Walking an edit's index again and
    again takes a third of the time at 90,000 nodes.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
