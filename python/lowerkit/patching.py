"""Turns targets on and off, and reports on them."""

import contextlib
import importlib
import sys
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Literal, NamedTuple

from lowerkit.hooks import TARGETS, Hook
from lowerkit.hooks.seams import Patch, Tally
from lowerkit.import_watch import ImportWatcher


class TargetStatus(NamedTuple):
    state: Literal["off", "waiting", "active", "declined"]
    reason: str
    calls: int
    fallbacks: int
    fallback_reasons: dict[str, int]


class _Target:
    def __init__(self, name: str) -> None:
        self.name = name
        self.tally = Tally()
        # One token for patch(), and one for each patched() block that is open.
        self.holders: set[object] = set()
        self.patches: dict[Hook, Patch] = {}
        self.refusals: dict[Hook, str] = {}

    def waiting_hooks(self) -> list[Hook]:
        settled = self.patches.keys() | self.refusals.keys()
        return [hook for hook in TARGETS[self.name] if self.holders and hook not in settled]

    def install(self, hook: Hook, host: ModuleType) -> None:
        # Planning imports modules, so it must not hold the lock: a thread that is importing one of
        # them may be waiting for it.
        planned = Patch(self.tally)
        try:
            hooks = importlib.import_module(f"lowerkit.hooks.{self.name}")
            getattr(hooks, hook.installer)(host, planned)
            refusal = None
        except Exception as error:  # no fault of ours may stop the host's import
            refusal = f"{hook.host}: {error}"
        with _lock:
            if hook not in self.waiting_hooks():
                return
            if refusal is None:
                planned.apply()
                self.patches[hook] = planned
                return
            self.refusals[hook] = refusal
        if refusal not in _warned:
            _warned.add(refusal)
            warnings.warn(f"lowerkit leaves this to stock: {refusal}", RuntimeWarning, stacklevel=2)

    def release(self, holders: set[object]) -> None:
        self.holders -= holders
        if not self.holders:
            while self.patches:
                self.patches.popitem()[1].undo()
            self.refusals.clear()

    def status(self) -> TargetStatus:
        state: Literal["off", "waiting", "active", "declined"]
        reason = "; ".join(self.refusals.values())
        if not self.holders:
            state, reason = "off", "not patched"
        elif self.patches:
            state = "active"
        elif self.refusals:
            state = "declined"
        else:
            state, reason = "waiting", f"{TARGETS[self.name][0].host} is not imported yet"
        reasons = dict(self.tally.fallbacks)
        return TargetStatus(state, reason, self.tally.calls, sum(reasons.values()), reasons)


def _waiting() -> list[tuple[_Target, Hook]]:
    return [(target, hook) for target in _targets.values() for hook in target.waiting_hooks()]


def _watch_waiting_hosts() -> None:
    with _lock:
        _watcher.watch(frozenset(hook.host for _, hook in _waiting()))


def _host_imported(host: ModuleType) -> None:
    for target, hook in _waiting():
        if hook.host == host.__name__:
            target.install(hook, host)
    _watch_waiting_hosts()


_targets = {name: _Target(name) for name in TARGETS}
_watcher = ImportWatcher(_host_imported)
_lock = threading.RLock()
_warned: set[str] = set()
_UNTIL_UNPATCH = object()


def _chosen(names: tuple[str, ...]) -> list[_Target]:
    for name in names:
        if not isinstance(name, str) or name not in _targets:
            raise ValueError(f"unknown target {name!r}; the targets are {', '.join(_targets)}")
    return [_targets[name] for name in names or _targets]


def _hold(targets: list[_Target], holder: object) -> None:
    with _lock:
        for target in targets:
            target.holders.add(holder)
    _watch_waiting_hosts()
    for _, hook in _waiting():
        if sys.modules.get(hook.host) is not None:
            # import_module waits for a module that another thread has not finished yet.
            _host_imported(importlib.import_module(hook.host))


def patch(*targets: str) -> None:
    """Turn on the named targets, or all of them. A host imported later is patched on import."""
    _hold(_chosen(targets), _UNTIL_UNPATCH)


def unpatch(*targets: str) -> None:
    """Put back the very objects that the hosts had, for the named targets or all of them."""
    with _lock:
        for target in _chosen(targets):
            target.release(set(target.holders))
    _watch_waiting_hosts()


@contextlib.contextmanager
def patched(*targets: str) -> Iterator[None]:
    """Keep the targets on inside a `with` block. Those that were on before it stay on."""
    chosen, holder = _chosen(targets), object()
    try:
        _hold(chosen, holder)
        yield
    finally:
        with _lock:
            for target in chosen:
                target.release({holder})
        _watch_waiting_hosts()


def status() -> dict[str, TargetStatus]:
    """Each target's state and its reason, and its counts since the process began."""
    with _lock:
        return {name: target.status() for name, target in _targets.items()}
