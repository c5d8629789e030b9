"""Turns targets on and off, and reports on them."""

import contextlib
import importlib
import sys
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Literal, NamedTuple

from lowerkit._hooks import TARGETS, Hook
from lowerkit._hooks.seams import Patch, Tally
from lowerkit._patching import releases
from lowerkit._patching.import_watch import ImportWatcher, is_absent

_ABSENT = "this release has no such module"
_UNTESTED = "untested with "


class TargetStatus(NamedTuple):
    state: Literal["off", "waiting", "active", "declined"]
    reason: str
    calls: int
    fallbacks: int
    fallback_reasons: dict[str, int]

    # Not fields, so that a status still unpacks into five values.
    @property
    def untested(self) -> str:
        """The hosts whose release was not tested, such as "torch 2.10.0". `reason` ends in them."""
        return self.reason.partition(_UNTESTED)[2]

    @property
    def declined(self) -> str:
        """The part of `reason` that says which hooks declined, and why."""
        is_settled = self.state in ("active", "declined")
        return self.reason.partition(_UNTESTED)[0].removesuffix("; ") if is_settled else ""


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

    def absent_hooks(self) -> list[Hook]:
        return [hook for hook in self.waiting_hooks() if is_absent(hook.host)]

    def install(self, hook: Hook, host: ModuleType) -> None:
        # Planning imports modules, so it must not hold the lock: a thread that is importing one of
        # them may be waiting for it.
        planned = Patch(self.tally)
        try:
            hooks = importlib.import_module(f"lowerkit._hooks.{self.name}")
            getattr(hooks, hook.installer)(host, planned)
        except Exception as error:  # no fault of ours may stop the host's import
            self.decline(hook, str(error))
            return
        with _lock:
            if hook in self.waiting_hooks():
                planned.apply()
                self.patches[hook] = planned

    def decline(self, hook: Hook, cause: str) -> None:
        refusal = f"{hook.host}: {cause}"
        with _lock:
            if hook not in self.waiting_hooks():
                return
            is_first = not self.refusals
            self.refusals[hook] = refusal
        # One warning for a target, however many of its hooks decline. Its status names them all.
        if is_first and refusal not in _warned:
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
        refusals = [*self.refusals.values(), *(f"{h.host}: {_ABSENT}" for h in self.absent_hooks())]
        untested = " and ".join(releases.untested(self.name))
        reason = "; ".join([*refusals, _UNTESTED + untested] if untested else refusals)
        if not self.holders:
            state, reason = "off", "not patched"
        elif self.patches:
            state = "active"
        elif refusals:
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
            # The host has the feature, so a missing part has moved. One that has dropped the whole
            # feature never brings us here, and its users get no warning.
            for absent in target.absent_hooks():
                target.decline(absent, _ABSENT)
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
