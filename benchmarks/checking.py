"""What a passing `lowerkit.check` costs, beside one plain onnxruntime session."""

import contextlib
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from torch.utils import _pytree as pytree

import lowerkit
from benchmarks import harness, jobs, processes

_SESSION = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
names = [each.name for each in session.get_inputs()]
session.run(None, dict(zip(names, numpy.load(sys.argv[2]).values())))
"""


@contextlib.contextmanager
def _watching_children(peaks: list[float]) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            for listing in Path("/proc/self/task").glob("*/children"):
                with contextlib.suppress(OSError, TypeError):
                    for child in listing.read_text().split():
                        # Until it has started its own program, a child shows its parent's memory.
                        if b"serve()" in Path(f"/proc/{child}/cmdline").read_bytes():
                            peaks.append(harness.memory_mb("VmHWM", child))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _checker(job: jobs.Job, path: Path, reports: list) -> Callable[[Path], object]:
    return lambda _: reports.append(lowerkit.check(job.model, path, job.inputs()))


def _row(job: jobs.Job, dynamo: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as empty:
        path, inputs = Path(folder) / "model.onnx", Path(folder) / "inputs.npz"
        with lowerkit.patched(), warnings.catch_warnings(action="ignore"):
            jobs.export(job, path, dynamo=dynamo)
        np.savez(inputs, *(x.numpy() for x in pytree.tree_leaves(job.inputs())))
        time.sleep(1)  # for the file to be written back
        reports, peaks = [], []
        with _watching_children(peaks):
            runs = [harness.measure(_checker(job, path, reports), Path(empty)) for _ in range(3)]
        session = processes.python("-c", _SESSION, path, inputs)
    reports[0].raise_if_not_ok()
    error = max(x.relative_error or 0 for trial in reports[0].trials for x in trial.outputs)
    return [
        f"{harness.median_seconds(runs):.1f}",
        harness.highest_peak(runs),
        f"{max(peaks):.0f}",
        f"{session.seconds:.1f} s, {session.peak_mb:.0f} MB",
        f"{error:.0e}",
    ]


def _rows() -> Iterator[list[str]]:
    for name, make in jobs.NETWORKS.items():
        job = make(None)
        for exporter, dynamo in ("default", True), ("dynamo=False", False):
            yield [name, exporter, *_row(job, dynamo)]


def main() -> None:
    costs = ["Seconds", "Extra MB in the script", "Runtime's peak MB", "One plain session"]
    harness.print_table("A passing check", ["Model", "Exporter", *costs, "Relative error"], _rows())
