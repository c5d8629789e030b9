"""The export scope: the time from the start of a thread's outermost export call to its end.

Hooks that run for every node act only inside it, and keep their tables in it. So `torch.compile`,
training and other threads meet stock, and nothing that an export has learned outlives it.
"""

import contextlib
import contextvars
import gc
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Table = TypeVar("Table")

_NEVER = 1 << 30


class Scope(dict[Callable[[], Any], Any]):
    """The tables of one export, by the class or function that makes each."""

    def __missing__(self, make: Callable[[], Any]) -> Any:
        table = self[make] = make()
        return table

    def table(self, make: Callable[[], Table]) -> Table:
        table: Table = self[make]
        return table


class _ThisThread(threading.local):
    # Not a context variable, which a worker thread may inherit.
    scope: Scope | None = None


this_thread = _ThisThread()


class _Collector:
    """Puts off full collections while any thread exports. Young cycles are still freed.

    A full collection walks all that the hosts have imported, and an export would set off many.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._exporters: set[int] = set()
        self._threshold = 0

    def enter(self) -> None:
        with self._lock:
            young, middle, full = gc.get_threshold()
            if full != _NEVER:
                self._threshold = full
            self._exporters.add(threading.get_ident())
            gc.set_threshold(young, middle, _NEVER)

    def leave(self) -> None:
        with self._lock:
            self._exporters.discard(threading.get_ident())
            self._resume()

    def forget_other_threads(self) -> None:
        """In a forked child, where they will never leave."""
        self._lock = threading.RLock()
        if self._exporters:
            self._exporters &= {threading.get_ident()}
            self._resume()

    def _resume(self) -> None:
        young, middle, full = gc.get_threshold()
        if not self._exporters and full == _NEVER:  # otherwise the program has chosen its own since
            gc.set_threshold(young, middle, self._threshold)


_collector = _Collector()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_collector.forget_other_threads)


@contextlib.contextmanager
def export_scope() -> Iterator[Scope]:
    """Opens this thread's scope, or joins the one that is open."""
    if (scope := this_thread.scope) is not None:
        yield scope
        return
    scope = Scope()
    try:
        this_thread.scope = scope
        _collector.enter()
        yield scope
    finally:
        this_thread.scope = None
        try:
            _collector.leave()
        except BaseException:  # Ctrl-C, which must not leave full collections off
            _collector.leave()
            raise
        scope.clear()


# By process, because a forked child must not wait for a thread that it does not have.
_export_locks: "dict[int, threading.RLock]" = {}


def export_lock() -> "threading.RLock":
    """Makes threads take turns at torch's ONNX exporters, which keep their state in globals."""
    return _export_locks.setdefault(os.getpid(), threading.RLock())


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    """Gives the variable a value for one call. Other threads do not see it."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
