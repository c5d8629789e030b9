"""Measures work that a new process does for the first time, with stock and with lowerkit."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import torch

from benchmarks import harness


def in_new_process(
    prepare: harness.Prepare, name: str, layers: int | None, is_patched: bool
) -> tuple[harness.Result, float]:
    """The work, and the seconds from the start of its process to the end of the work."""
    start = time.perf_counter()
    rival = harness.Rival(prepare, (name, layers, is_patched))
    with tempfile.TemporaryDirectory() as folder, harness.worker(rival) as run:
        before = time.perf_counter() - start
        result = run(Path(folder))
    if is_patched and not result.calls:
        raise RuntimeError(f"{name} did not run on the fast path")
    return result, before + result.seconds


def measure(prepare: harness.Prepare, name: str, layers: int | None, rounds: int) -> list[str]:
    sides = [False, True] * rounds
    results, wholes = zip(*(in_new_process(prepare, name, layers, x) for x in sides), strict=True)
    slow, fast = statistics.median(wholes[::2]), statistics.median(wholes[1::2])
    whole = f"{slow:.3g} / {fast:.3g} ({slow / fast:.2f}x)"
    return [*harness.comparison(results[::2], results[1::2]), whole]


def print_table(
    title: str, prepare: harness.Prepare, labels: Mapping[str, str], layers: int | None, rounds: int
) -> None:
    rows = ([label, *measure(prepare, name, layers, rounds)] for name, label in labels.items())
    title += f", torch {torch.__version__}" + (f", {layers} layers" if layers else "")
    harness.print_table(title, ["Model", *harness.COMPARISON, "Whole process s"], rows)


def run_command(command: str, rows: Collection[str], main: Callable[..., None]) -> None:
    parser = argparse.ArgumentParser(prog=command)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(rows)}; all by default")
    parser.add_argument("--layers", type=int, help="cut each model to this many, for a quick look")
    parser.add_argument("--rounds", type=int, default=1, help="new processes for each rival")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    if options.rounds < 1 or (options.layers is not None and options.layers < 1):
        parser.error("--layers and --rounds must be 1 or more")
    print(harness.describe_machine())
    main(options.rows, options.layers, options.rounds)
