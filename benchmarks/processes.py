"""Measures a whole Python process, with its start and its imports."""

import subprocess
import sys
import time
from typing import NamedTuple

# The peak that the kernel reports for a child starts from its parent's, so a small one is between.
_PARENT = """
import os, subprocess, sys
child = subprocess.Popen([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_maxrss)
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


def python(*arguments: object) -> Cost:
    command = [sys.executable, "-I", "-S", "-c", _PARENT, *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return Cost(time.perf_counter() - start, int(done.stdout) * 1024 / 1e6)
