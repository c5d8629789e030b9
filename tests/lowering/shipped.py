"""Runs tests from ExecuTorch's wheel with stock and with lowerkit, and compares what they make.

Each test must end as it does with stock, and each `.pte` and delegate that it makes must have the
same bytes. This file is also the pytest plugin that notes them.
"""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import executorch
import numpy as np
import pytest
import torch

import lowerkit

FOLDERS = [
    *("exir/tests", "exir/backend/test", "exir/emit/test", "exir/program/test"),
    *("exir/verification/test", "backends/transforms/test", "backends/arm/test/passes"),
    *("backends/xnnpack/test/ops", "backends/xnnpack/test/passes"),
]
_made = []


def _noting(kind, bytes_of):
    build = kind.__init__

    def build_and_note(self, *args, **kwargs):
        build(self, *args, **kwargs)
        _made.append(hashlib.sha256(bytes_of(self)).hexdigest()[:12])

    kind.__init__ = build_and_note


def pytest_configure():
    from executorch import exir
    from executorch.exir.lowered_backend_module import LoweredBackendModule

    torch.set_num_threads(1)
    torch._logging._internal.trace_log.disabled = True
    _noting(exir.ExecutorchProgramManager, lambda manager: bytes(manager._pte_data))
    _noting(LoweredBackendModule, lambda module: bytes(module.processed_bytes))
    if os.environ["SHIPPED_RIVAL"] == "lowerkit":
        lowerkit.patch("arm")
    torch.manual_seed(0)  # some modules draw their inputs as they are imported


def pytest_collection_modifyitems(items):
    every = int(os.environ["SHIPPED_EVERY"])
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % every == 0]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(0)
    _made.clear()
    outcome = "passed"
    try:
        return (yield)
    except BaseException as error:
        outcome = type(error).__name__
        raise
    finally:
        served = lowerkit.status()["executorch"].hooks["retrace"].calls
        with open(os.environ["SHIPPED_RECORD"], "a") as record:
            print(json.dumps([item.nodeid, outcome, _made, served]), file=record)


def pytest_runtest_logreport(report):
    """unittest's failures reach pytest through its reports, and not as exceptions."""
    if report.when == "call":
        with open(os.environ["SHIPPED_RECORD"], "a") as record:
            print(json.dumps([f"{report.nodeid} ends", report.outcome, [], 0]), file=record)


def _start(rival, options, scratch):
    root = Path(executorch.__path__[0])
    variables = os.environ | {
        "SHIPPED_RIVAL": rival,
        "SHIPPED_EVERY": str(options.every),
        "SHIPPED_RECORD": str(scratch / rival),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, sys.path))),
        "PYTHONHASHSEED": "0",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    command = [sys.executable, "-m", "pytest", "-p", "lowering.shipped", "-p", "no:cacheprovider"]
    command += ["-c", os.devnull, f"--rootdir={root}", "--noconftest", "--import-mode=importlib"]
    command += ["--continue-on-collection-errors", "-q", "--tb=line", "--disable-warnings"]
    paths = [root / folder for folder in options.folders or FOLDERS]
    with (scratch / f"{rival}.log").open("w") as log:
        return subprocess.Popen(
            [*command, *paths], cwd=scratch, env=variables, stdout=log, stderr=log
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", help="or files, inside the executorch package")
    parser.add_argument("--every", type=int, default=4, help="take one test in this many")
    options, scratch = parser.parse_args(), Path(tempfile.mkdtemp(prefix="shipped-"))
    for process in [_start(rival, options, scratch) for rival in ("stock", "lowerkit")]:
        process.wait()
    stock, ours = (
        {name: rest for name, *rest in map(json.loads, (scratch / rival).read_text().splitlines())}
        for rival in ("stock", "lowerkit")
    )
    different = [name for name in stock if ours.get(name, [])[:2] != stock[name][:2]]
    for name in different:
        print(f"{name}: {ours.get(name)}, and stock has {stock[name]}")
    passed = sum(name.endswith(" ends") and x[0] == "passed" for name, x in stock.items())
    files, served = sum(len(x[1]) for x in stock.values()), max(x[2] for x in ours.values())
    print(f"{passed} tests pass with stock, and make {files} files and delegates")
    print(f"{len(different)} differ; lowerkit retraced {served} nodes; the logs are in {scratch}")
    return bool(different) or not served


if __name__ == "__main__":
    sys.exit(main())
