"""Builds the packages from a clean clone of HEAD, and uses them far from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy
import pytest
from tools import matrix

ROOT = Path(__file__).parents[2]

EXPORT = """
import sys, torch, lowerkit
assert lowerkit.__file__.startswith(sys.prefix), lowerkit.__file__
torch.onnx.export(torch.nn.Linear(300, 200), (torch.ones(1, 2, 300),), "m.onnx", dynamo=False)
"""

# Returns None very often, and uses formats with a length in both directions.
OLD_PYTHON = """
import os, sys
from lowerkit import _C
assert _C.__file__.startswith(os.getcwd()), _C.__file__
with open("file", "wb") as file:
    for _ in range(2 * min(sys.getrefcount(None), 50_000)):
        _C.reserve(file.fileno(), 0)
assert _C.onnx_splice(b"", bytes(16), ()) == (b"", [])
"""


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def dist(clone):
    """The wheel is built from the sdist, in an environment that holds no torch."""
    run(sys.executable, "-m", "build", clone)
    return clone / "dist"


def test_the_wheel_keeps_to_the_stable_abi_and_holds_only_the_package(dist):
    [wheel] = dist.glob("lowerkit-*-cp311-abi3-*.whl")
    run(sys.executable, "-m", "abi3audit", "--strict", wheel)
    names = zipfile.ZipFile(wheel).namelist()
    assert {"lowerkit/_C.abi3.so", "lowerkit/_C.pyi", "lowerkit/py.typed"} <= set(names)
    assert all(name.startswith(("lowerkit/", "lowerkit-")) for name in names)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_runs_an_export(source, clone, request, tmp_path):
    if source == "git":
        package = f"git+{clone.as_uri()}"
    else:
        [package] = request.getfixturevalue("dist").glob("*.whl" if source == "wheel" else "*.gz")
    home = tmp_path / "venv"
    venv.create(home)
    python = home / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package)
    run(python, ROOT / "tests" / "packages" / "smoke.py", cwd=tmp_path)

    # The hosts are borrowed from this environment, since they take gigabytes.
    hosts = Path(sys.modules["torch"].__file__).parents[1]
    packages = sysconfig.get_path("purelib", "venv", {"base": home})
    Path(packages, "hosts.pth").write_text(f"{hosts}\n")
    (tmp_path / "export.py").write_text(EXPORT)
    report = run(home / "bin" / "lowerkit", "run", "--verify", "export.py", cwd=tmp_path).stderr
    assert "compared 1 export: 1 with the same bytes as stock\n" in report
    assert "accelerated onnx (1 call" in report


def test_a_build_with_newer_headers_runs_on_this_python(tmp_path):
    """Needs Python 3.13 on the path or in pyenv, as `make matrix` does."""
    where = "import sysconfig; print(sysconfig.get_path('include'))"
    headers = run(matrix.find_python("3.13"), "-c", where).stdout.strip()
    package = tmp_path / "lowerkit"
    shutil.copytree(ROOT / "python" / "lowerkit", package, ignore=shutil.ignore_patterns("*.so"))
    flags = ["-shared", "-fPIC", "-pthread", "-DPy_LIMITED_API=0x030B0000"]
    includes = [f"-I{folder}" for folder in (ROOT / "csrc", headers, numpy.get_include())]
    run("cc", *flags, *includes, *(ROOT / "csrc").rglob("*.c"), "-lm", "-o", package / "_C.abi3.so")
    run(sys.executable, "-c", OLD_PYTHON, cwd=tmp_path)
