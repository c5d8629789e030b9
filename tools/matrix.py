"""Runs the tests against other releases of the hosts, in one environment at a time.

Each environment takes several GB, and is removed afterwards. All of them load the extension that
`make build` left in python/, as they would load one abi3 wheel.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Environment(NamedTuple):
    python: str
    packages: str
    tests: str = "tests"


_TOOLS = "expecttest pytest pytest-xdist safetensors setuptools tqdm transformers==5.27.1"
_ONNX = "onnx==1.21.0 onnx-ir==1.2.0 onnxscript==0.7.2 onnxruntime==1.32.0"
_NEWEST_ONNX = "onnx==1.24.0 onnx-ir==1.2.0 onnxscript==0.7.2 onnxruntime==1.32.0"
_ARM_TESTS = "tests/arm tests/patching"

# Keep _patching/releases.py and docs/compatibility.md in step with this; a test compares them.
ENVIRONMENTS = {
    "torch-2.9": Environment(
        "3.11",
        "torch==2.9.1 numpy==1.26.4 ml_dtypes==0.5.1 "
        "onnx==1.19.1 onnx-ir==0.1.13 onnxscript==0.5.7 onnxruntime==1.32.0",
    ),
    "torch-2.14": Environment(
        "3.11",
        "torch==2.14.1 executorch==1.5.1 torchao==0.18.0 tosa-tools==2026.5.0 "
        f"ethos-u-vela==5.1.0 numpy==2.1.3 {_ONNX}",
    ),
    "torch-2.16": Environment(
        "3.13", f"torch==2.16.0 numpy==2.5.5 ml_dtypes==0.7.0 {_NEWEST_ONNX}"
    ),
    "executorch-1.2": Environment(
        "3.11",
        "torch==2.11.0 executorch==1.2.0 torchao==0.17.0 tosa-tools==2026.2.1 "
        f"ethos-u-vela==5.1.0 numpy==2.1.3 {_ONNX}",
        _ARM_TESTS,
    ),
    "executorch-1.3": Environment(
        "3.11",
        "torch==2.12.1 executorch==1.3.1 torchao==0.17.0 tosa-tools==2026.2.1 "
        f"ethos-u-vela==5.1.0 numpy==2.1.3 {_ONNX}",
        _ARM_TESTS,
    ),
    "executorch-1.6": Environment(
        "3.11",
        "torch==2.15.0 executorch==1.6.0 torchao==0.18.0 tosa-tools==2026.5.0 "
        f"ethos-u-vela==5.2.0 numpy==2.1.3 {_ONNX}",
        f"{_ARM_TESTS} tests/lowering",
    ),
}


def _succeeds(*command: str | Path, **options: object) -> bool:
    return subprocess.run(command, cwd=ROOT, **options).returncode == 0


def find_python(version: str) -> str | None:
    if sys.version.startswith(f"{version}."):
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    # pyenv's shim is on the path even where it refuses to run.
    return next((str(p) for p in found if p and _succeeds(p, "-V", capture_output=True)), None)


def _build_and_test(environment: Environment, folder: Path, arguments: Sequence[str]) -> str:
    python = folder / "bin" / "python"
    if not python.exists():
        base = find_python(environment.python)
        if base is None:
            return f"found no python{environment.python} on the path or in pyenv"
        if not _succeeds(base, "-m", "venv", folder):
            return "could not be made"
    packages = f"{environment.packages} {_TOOLS}".split()
    if not _succeeds(python, "-m", "pip", "install", "--quiet", "--no-compile", *packages):
        return "would not install"
    # With no path among its arguments, pytest runs its testpaths.
    tests = "-o", f"testpaths={environment.tests}", "-p", "no:cacheprovider", "-rfEs", *arguments
    variables = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    # pip compiled nothing, and many tests start an interpreter that imports torch.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    return "passed" if _succeeds(python, "-m", "pytest", *tests, env=variables) else "FAILED"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, usage="%(prog)s [OPTIONS] [NAME ...] [-- PYTEST_ARGUMENTS]"
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(ENVIRONMENTS)}; default: all"
    )
    parser.add_argument(
        "--folder",
        type=Path,
        default=ROOT / "build" / "matrix",
        help="where the environments go; one that is there already is used again, and stays",
    )
    parser.add_argument("--keep", action="store_true", help="do not remove new environments")
    return parser


def main(words: list[str]) -> int:
    end = words.index("--") if "--" in words else len(words)
    parser = _parser()
    options = parser.parse_intermixed_args(words[:end])
    if unknown := [name for name in options.names if name not in ENVIRONMENTS]:
        parser.error(f"unknown environment {unknown[0]!r}; there are {', '.join(ENVIRONMENTS)}")
    results = {}
    for name in options.names or ENVIRONMENTS:
        folder, start = options.folder.resolve() / name, time.monotonic()
        stays = options.keep or folder.exists()
        print(f"== {name}: {ENVIRONMENTS[name].packages}", flush=True)
        try:
            outcome = _build_and_test(ENVIRONMENTS[name], folder, words[end + 1 :])
        finally:
            if not stays:
                shutil.rmtree(folder, ignore_errors=True)
        results[name] = outcome, time.monotonic() - start
    for name, (outcome, seconds) in results.items():
        print(f"{name:<16} {outcome} ({seconds:.0f} s)")
    return int(any(outcome != "passed" for outcome, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
