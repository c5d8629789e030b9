"""Keeps Python's cycle collector from walking, again and again, objects that are still in use."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 1 << 30


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """An edit's index is many small lists that all live to its end, and that the collector would
    walk again and again: a third of the time at 90,000 nodes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def full_collections_put_off() -> Iterator[None]:
    """Young cycles are still freed. A full collection walks all that the hosts have imported."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], _NEVER)
    ours = gc.get_threshold()
    try:
        yield
    finally:
        if gc.get_threshold() == ours:  # otherwise the program has chosen its own since
            gc.set_threshold(*before)
