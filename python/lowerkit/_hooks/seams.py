"""What every hook is made of: checks on a host, changes that can be undone, and counts."""

import collections
import contextlib
import contextvars
import functools
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

Stock = Callable[..., Any]

_undone: weakref.WeakSet[Stock] = weakref.WeakSet()

# By process, because a forked child must not wait for a thread that it does not have.
_export_locks: "dict[int, threading.RLock]" = {}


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


def require_parameters(function: Callable[..., Any], *names: str, exactly: bool = False) -> None:
    """The function's parameters must begin with these, or be exactly these."""
    found = tuple(inspect.signature(function).parameters)
    if (found if exactly else found[: len(names)]) != names:
        raise SeamError(f"{function.__qualname__} takes {found}, where {names} was expected")


def require_mentions(function: Callable[..., Any], names: Iterable[str]) -> None:
    """The function's code must use each of these globals or attributes."""
    missing = set(names) - set(inspect.unwrap(function).__code__.co_names)
    if missing:
        raise SeamError(f"{function.__qualname__} no longer uses {', '.join(sorted(missing))}")


def require_no_other_functions(host: ModuleType, names: Iterable[str]) -> None:
    """Where ours run in place of a module's functions, a new one is a step that we would skip."""
    own = {
        name
        for name, value in vars(host).items()
        if inspect.isfunction(value) and value.__globals__ is vars(host)
    }
    if unknown := own.difference(names):
        raise SeamError(f"it has functions that we do not know: {', '.join(sorted(unknown))}")


def require_little_endian() -> None:
    if sys.byteorder != "little":
        raise SeamError("the file format is little-endian, and this machine is not")


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    """State that lasts for one call, and that other threads do not see."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def export_lock() -> "threading.RLock":
    """torch's exporters keep their state in globals, so threads take turns."""
    return _export_locks.setdefault(os.getpid(), threading.RLock())


def _swap_in_modules(pairs: Iterable[tuple[object, object]]) -> None:
    """Every module's global that is the first of a pair becomes the second."""
    successors = {id(old): new for old, new in pairs}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not vars(), which would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            for name, value in list(names.items()):
                if id(value) in successors:
                    names[name] = successors[id(value)]


def _without_undone(function: Any) -> Any:
    """Two targets may wrap one function, and be undone in either order."""
    while inspect.isfunction(function) and function in _undone:
        function = function.__wrapped__  # type: ignore[attr-defined]
    return function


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
                setattr(owner, name, _without_undone(stock))

        self.change(lambda: setattr(owner, name, ours), undo)

    def _wrapper(self, stock: Stock, serve: Callable[..., Any]) -> Stock:
        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # A reference to the wrapper can outlive the patch.
            return serve(stock, *args, **kwargs) if self.is_applied else stock(*args, **kwargs)

        self.change(lambda: None, lambda: _undone.add(wrapper))
        return wrapper

    def wrap(self, owner: Any, name: str, serve: Callable[..., Any]) -> None:
        """Calls of `owner.name(...)` become `serve(stock, ...)`."""
        stock = inspect.getattr_static(owner, name)
        if isinstance(stock, classmethod | staticmethod):
            ours: Any = type(stock)(self._wrapper(stock.__func__, serve))
        else:
            ours = self._wrapper(getattr(owner, name), serve)
        self.replace(owner, name, ours)

    def replace_everywhere(self, stock: Sequence[object], ours: Sequence[object]) -> None:
        """As `replace`, in each module that has one of these objects under any name."""
        self.change(
            lambda: _swap_in_modules(zip(stock, ours, strict=True)),
            lambda: _swap_in_modules(zip(ours, map(_without_undone, stock), strict=True)),
        )

    def wrap_everywhere(
        self, host: ModuleType, names: Iterable[str], serve: Callable[..., Any]
    ) -> None:
        """As `wrap`, and also in each module that has imported these functions by name."""
        stock = [getattr(host, name) for name in names]
        self.replace_everywhere(stock, [self._wrapper(function, serve) for function in stock])

    def apply(self) -> None:
        self.is_applied = True
        for apply, _ in self._changes:
            apply()

    def undo(self) -> None:
        self.is_applied = False
        for _, undo in reversed(self._changes):
            undo()
