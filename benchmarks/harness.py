"""Measures rivals in turns, so that a drift in the machine's speed falls on all of them."""

import contextlib
import ctypes
import gc
import hashlib
import logging
import multiprocessing
import os
import platform
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import lowerkit

# Called in a worker process, untimed. Returns the work to time, which writes into a given folder.
Prepare = Callable[..., Callable[[Path], object]]


class Result(NamedTuple):
    seconds: float
    peak_mb: float  # above what the process held just before; NaN where it cannot be measured
    digest: str  # of the files that were written, and of any bytes returned
    calls: int  # that lowerkit served
    fallbacks: int


class Later(NamedTuple):
    """What timed work returns if its bytes are to be made after the clock has stopped."""

    to_bytes: Callable[[Any], bytes]
    result: Any


class Rival(NamedTuple):
    prepare: Prepare
    arguments: tuple[Any, ...] = ()
    targets: tuple[str, ...] = ()  # to patch


def describe_machine() -> str:
    from lowerkit import _C

    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return f"{processor}, {os.cpu_count()} cores, {_C.CPU_TIER}, Python {platform.python_version()}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown, each row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def time_in_turns(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 9, repeats: int = 1
) -> dict[str, float]:
    """The median seconds of one call of each, in this process, after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, run in rivals.items():
            start = time.perf_counter()
            for _ in range(repeats):
                run()
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def memory_mb(field: str, process: str = "self") -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6


def digest_of(folder: Path, returned: object = None) -> str:
    if isinstance(returned, Later):
        returned = returned.to_bytes(returned.result)
    digest = hashlib.sha256(returned if isinstance(returned, bytes) else b"")
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _counts() -> tuple[int, int]:
    statuses = lowerkit.status().values()
    return sum(s.calls for s in statuses), sum(s.fallbacks for s in statuses)


def measure(run: Callable[[Path], object], folder: Path) -> Result:
    gc.collect()
    held = float("nan")
    if sys.platform == "linux":
        # Memory that an earlier run freed must not hide this run's needs.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            held = memory_mb("VmRSS")
    calls, fallbacks = _counts()
    start = time.perf_counter()
    returned = run(folder)
    seconds = time.perf_counter() - start
    peak = memory_mb("VmHWM") - held if held == held else held
    return Result(
        seconds, peak, digest_of(folder, returned), _counts()[0] - calls, _counts()[1] - fallbacks
    )


def _serve(pipe: Connection, rival: Rival) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    run = rival.prepare(*rival.arguments)
    if rival.targets:
        lowerkit.patch(*rival.targets)
    pipe.send(None)
    while folder := pipe.recv():
        pipe.send(measure(run, folder))


@contextlib.contextmanager
def worker(rival: Rival) -> Iterator[Callable[[Path], Result]]:
    """A process of the rival's own, so that it meets no other rival's heap or caches."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, rival))
    process.start()
    theirs.close()

    def run(folder: Path) -> Result:
        ours.send(folder)
        return ours.recv()

    try:
        ours.recv()
        yield run
    finally:
        with contextlib.suppress(OSError):
            ours.send(None)
        process.join()


def run_in_turns(rivals: Mapping[str, Rival], rounds: int) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in rivals}
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(worker(rival)) for name, rival in rivals.items()}
        for _ in range(rounds):
            for name, run in workers.items():
                with tempfile.TemporaryDirectory() as folder:
                    results[name].append(run(Path(folder)))
    for name, rival in rivals.items():
        if rival.targets and any(r.fallbacks or not r.calls for r in results[name]):
            raise RuntimeError(f"{name} did not run on the fast path")
    return results


def against_stock(
    targets: str | tuple[str, ...], prepare: Prepare, *arguments: Any, rounds: int
) -> tuple[list[Result], list[Result]]:
    """The same work without lowerkit, and with one or more of its targets."""
    targets = (targets,) if isinstance(targets, str) else targets
    rivals = {"stock": Rival(prepare, arguments), "lowerkit": Rival(prepare, arguments, targets)}
    results = run_in_turns(rivals, rounds)
    return results["stock"], results["lowerkit"]


def median_seconds(results: Iterable[Result]) -> float:
    return statistics.median(result.seconds for result in results)


def highest_peak(results: Iterable[Result]) -> str:
    return f"{max(result.peak_mb for result in results):.0f}"


COMPARISON = ("Stock s", "lowerkit s", "Ratio", "Stock peak MB", "lowerkit peak MB", "Same bytes")


def comparison(stock: Sequence[Result], ours: Sequence[Result]) -> list[str]:
    """The cells under COMPARISON."""
    slow, fast = median_seconds(stock), median_seconds(ours)
    same = all(a.digest == b.digest for a, b in zip(stock, ours, strict=True))
    times = [f"{slow:.3g}", f"{fast:.3g}", f"{slow / fast:.2f}x"]
    return [*times, highest_peak(stock), highest_peak(ours), "yes" if same else "NO"]
