"""Keeps Python's cycle collector from walking, again and again, objects that are still in use."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the cycle collector off for a block.

    An edit's index is many small lists that all live to its end. The collector would walk them
    again and again, which takes a third of the time at 90,000 nodes.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
