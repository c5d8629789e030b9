"""What lowerkit adds to the start of a program."""

import statistics
import subprocess
import sys

from benchmarks import commands, first_export, harness

TIMER = "import time; {}; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
STEPS = {
    "import numpy": "pass",
    "import lowerkit": "import numpy",
    "import lowerkit; lowerkit.patch()": "import numpy",
    "from lowerkit import to_numpy": "import numpy",
}
STARTS = {"stock": "pass", "lowerkit": "import lowerkit; lowerkit.patch()"}


def _medians(codes: dict[str, str]) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in codes}
    for _ in range(11):
        for name, code in codes.items():
            seconds[name].append(float(subprocess.check_output([sys.executable, "-c", code])))
    return {name: statistics.median(each) for name, each in seconds.items()}


def main() -> None:
    commands.use_compiled_modules()
    seconds = _medians({step: TIMER.format(before, step) for step, before in STEPS.items()})
    rows = ([f"`{step}`", f"{each * 1e3:.1f}"] for step, each in seconds.items())
    harness.print_table("Imports, each but the first after NumPy's", ["Statement", "ms"], rows)
    imports = f"import {', '.join(first_export.IMPORTS)}"
    seconds = _medians({x: TIMER.format("pass", f"{STARTS[x]}; {imports}") for x in STARTS})
    rows = ([name, f"{each:.2f}"] for name, each in seconds.items())
    harness.print_table("Importing torch and its default exporter", ["With", "Seconds"], rows)
