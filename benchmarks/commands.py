"""Whole commands that write into a folder, with `python` and with `lowerkit run`, in turns."""

import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import lowerkit
from benchmarks import harness, processes

_STARTS = (), ("-m", "lowerkit", "run")


def comparison(words: Callable[[Path], Sequence[object]], rounds: int) -> list[str]:
    """The cells under harness.COMPARISON. `words(folder)` is what follows `python`."""
    results: tuple[list[harness.Result], ...] = [], []
    for _ in range(rounds):
        for start, runs in zip(_STARTS, results, strict=True):
            with tempfile.TemporaryDirectory() as folder:
                cost = processes.python(*start, *words(Path(folder)))
                runs.append(harness.Result(*cost, harness.digest_of(Path(folder)), 0, 0))
    return harness.comparison(*results)


def alone(words: Sequence[object], rounds: int) -> list[str]:
    """The seconds and the peak of a process without lowerkit."""
    costs = [processes.python(*words) for _ in range(rounds)]
    seconds = statistics.median(cost.seconds for cost in costs)
    return [f"{seconds:.3g}", f"{max(cost.peak_mb for cost in costs):.0f}"]


def use_compiled_modules() -> None:
    """Without them, each process would compile lowerkit again, as an installed one never does."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    processes.python("-m", "compileall", "-q", Path(lowerkit.__file__).parent)
