"""Builds the packages from a clean clone of HEAD, and uses them far from the checkout."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from tools import matrix

ROOT = Path(__file__).parents[2]

EXPORT = """
import sys, torch, lowerkit
assert lowerkit.__file__.startswith(sys.prefix), lowerkit.__file__
model = torch.nn.Sequential(*(torch.nn.Linear(200, 200) for _ in range(3))).eval()
torch.onnx.export(model, (torch.ones(1, 2, 200),), "m.onnx")
for target, hook in ("export", "replay"), ("onnx", "repeated_translations"), ("onnx", "onnx_save"):
    assert lowerkit.status()[target].hooks[hook].calls, hook
"""

# What a build with newer headers may get wrong: the references to None, and formats with a length.
OLD_PYTHON = """
import sys
from lowerkit import _C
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


@pytest.mark.parametrize("source", ["wheel", "sdist", "git", "built on 3.13"])
def test_an_install_runs_an_export(source, clone, request, tmp_path):
    if source == "git":
        package = f"git+{clone.as_uri()}"
    elif source == "built on 3.13":
        [package] = request.getfixturevalue("newer_build").glob("*.whl")
    else:
        [package] = request.getfixturevalue("dist").glob("*.whl" if source == "wheel" else "*.gz")
    home = tmp_path / "venv"
    venv.create(home)
    python = home / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package)
    run(python, ROOT / "tests" / "packages" / "smoke.py", cwd=tmp_path)
    run(python, "-c", OLD_PYTHON, cwd=tmp_path)

    # The hosts are borrowed from this environment, since they take gigabytes.
    hosts = Path(sys.modules["torch"].__file__).parents[1]
    packages = sysconfig.get_path("purelib", "venv", {"base": home})
    Path(packages, "hosts.pth").write_text(f"{hosts}\n")
    (tmp_path / "export.py").write_text(EXPORT)
    report = run(home / "bin" / "lowerkit", "run", "--verify", "export.py", cwd=tmp_path).stderr
    assert "compared 1 export: 1 with the same bytes as stock\n" in report
    assert "fell back on nothing" in report


@pytest.fixture(scope="module")
def newer_build(clone, tmp_path_factory):
    """Needs Python 3.13 on the path or in pyenv, as `make matrix` does."""
    folder = tmp_path_factory.mktemp("newer")
    run(
        matrix.find_python("3.13"),
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "-w",
        folder,
        f"git+{clone.as_uri()}",
    )
    return folder
