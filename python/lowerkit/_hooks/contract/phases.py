"""Times the phases of an export, for `lowerkit run --timings` and for the line on a terminal."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from lowerkit._hooks import Hook
from lowerkit._hooks.tally import Tally, tallies
from lowerkit._weights import progress
from lowerkit._wording import counted


def _hook_tallies() -> dict[str, Tally]:
    return {key.name: tally for key, tally in tallies.copy().items() if isinstance(key, Hook)}


def _steps() -> int:
    return sum(tally.calls + sum(tally.fallbacks.values()) for tally in _hook_tallies().values())


class Timing:
    """One export: a thread's outermost phase, with those inside it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.has_failed = False
        self.seconds: dict[str, float] = {}  # of each phase, without the phases inside it
        self.served: collections.Counter[str] = collections.Counter()  # by hook
        self.left: collections.Counter[tuple[str, str]] = collections.Counter()  # hook and reason
        self.pass_seconds: dict[str, float] = collections.defaultdict(float)  # as for phases
        self.pass_runs: collections.Counter[str] = collections.Counter()
        self.phase = name
        self.running_pass: str | None = None
        self._since = time.perf_counter()
        self._earlier_steps = _steps()
        self._add_counts(-1)

    def switch_to(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[self.phase] = self.seconds.get(self.phase, 0) + now - self._since
        self.phase, self._since = phase, now

    def finish(self) -> None:
        self.switch_to(self.name)
        self._add_counts(1)
        self.served, self.left = +self.served, +self.left  # without the zeros

    def status(self) -> str:
        """Where the export is now. Another thread asks."""
        phase = self.phase
        where = self.name if phase == self.name else f"{self.name}: {phase}"
        return f"{where}, {counted(_steps() - self._earlier_steps, 'step')}"

    def _add_counts(self, sign: int) -> None:
        for hook, tally in _hook_tallies().items():
            self.served[hook] += sign * tally.calls
            for reason, count in dict(tally.fallbacks).items():
                self.left[hook, reason] += sign * count


# Each is given every export that ends.
listeners: list[Callable[[Timing], object]] = []


class _ThisThread(threading.local):
    timing: Timing | None = None


_this_thread = _ThisThread()


@contextlib.contextmanager
def _inner_phase(timing: Timing, name: str) -> Iterator[None]:
    outer = timing.phase
    timing.switch_to(name)
    progress.erase_status()  # the hosts print between their phases
    try:
        yield
    finally:
        timing.switch_to(outer)
        progress.erase_status()


@contextlib.contextmanager
def _export(name: str) -> Iterator[None]:
    timing = Timing(name)
    try:
        _this_thread.timing = timing
        with progress.status_line(timing.status):
            yield
    except BaseException:
        timing.has_failed = True
        raise
    finally:
        _this_thread.timing = None
        timing.finish()
        for listener in listeners:
            listener(timing)


@contextlib.contextmanager
def timed_pass(name: str) -> Iterator[None]:
    """The time inside counts for this pass over a graph, and not for one that has started it."""
    if (timing := _this_thread.timing) is None:
        yield
        return
    outer, start = timing.running_pass, time.perf_counter()
    timing.running_pass = name
    timing.pass_runs[name] += name != outer
    try:
        yield
    finally:
        timing.running_pass, seconds = outer, time.perf_counter() - start
        timing.pass_seconds[name] += seconds
        if outer is not None:
            timing.pass_seconds[outer] -= seconds


def phase(name: str) -> contextlib.AbstractContextManager[None]:
    """The time inside counts under this name. A phase that lies in no other is an export."""
    if (timing := _this_thread.timing) is not None:
        return _inner_phase(timing, name)
    return _export(name) if listeners or progress.is_shown() else contextlib.nullcontext()
