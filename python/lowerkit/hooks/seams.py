"""What every hook is made of: checks on a host, changes that can be undone, and counts."""

import collections
import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any


class SeamError(Exception):
    """The host is not built the way that a hook expects, so the hook declines."""


class Tally:
    """How many calls a target served, and how many it left to stock, by reason."""

    def __init__(self) -> None:
        self.calls = 0
        self.fallbacks: collections.Counter[str] = collections.Counter()
        self._lock = threading.RLock()

    def count_call(self) -> None:
        with self._lock:
            self.calls += 1

    def count_fallback(self, reason: str) -> None:
        with self._lock:
            self.fallbacks[reason] += 1


def require_parameters(function: Callable[..., Any], *names: str) -> None:
    """The function's parameters must begin with these."""
    found = tuple(inspect.signature(function).parameters)
    if found[: len(names)] != names:
        raise SeamError(f"{function.__qualname__} takes {found}, where {names} was expected")


def require_mentions(function: Callable[..., Any], names: Iterable[str]) -> None:
    """The function's code must use each of these globals or attributes."""
    missing = set(names) - set(inspect.unwrap(function).__code__.co_names)
    if missing:
        raise SeamError(f"{function.__qualname__} no longer uses {', '.join(sorted(missing))}")


class Patch:
    """Changes to a host. An installer only plans them, so a refusal leaves the host untouched."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.is_applied = False
        self._changes: list[tuple[Callable[[], object], Callable[[], object]]] = []

    def change(self, apply: Callable[[], object], undo: Callable[[], object]) -> None:
        self._changes.append((apply, undo))

    def replace(self, owner: Any, name: str, ours: object) -> None:
        stock = inspect.getattr_static(owner, name)

        def undo() -> None:
            # Whatever someone has put on top of ours since then is theirs to remove.
            if inspect.getattr_static(owner, name, None) is ours:
                setattr(owner, name, stock)

        self.change(lambda: setattr(owner, name, ours), undo)

    def wrap(self, owner: Any, name: str, serve: Callable[..., Any]) -> None:
        """Calls of `owner.name(...)` become `serve(stock, ...)`."""
        is_class_method = isinstance(inspect.getattr_static(owner, name), classmethod)
        stock = getattr(owner, name).__func__ if is_class_method else getattr(owner, name)

        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # A reference to the wrapper can outlive the patch.
            return serve(stock, *args, **kwargs) if self.is_applied else stock(*args, **kwargs)

        self.replace(owner, name, classmethod(wrapper) if is_class_method else wrapper)

    def apply(self) -> None:
        self.is_applied = True
        for apply, _ in self._changes:
            apply()

    def undo(self) -> None:
        self.is_applied = False
        for _, undo in reversed(self._changes):
            undo()
