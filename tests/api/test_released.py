"""Whatever a release has offered keeps working: names, parameters, targets, settings and flags."""

import functools
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import pytest

import lowerkit
from lowerkit import cli
from support import output_of, python
from support.hosts import TARGETS

HERE = Path(__file__).parent
PROJECT = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]


def has_host(module):
    area = [*module.split("."), ""][1]
    return area in TARGETS or area not in ("arm", "nnapi")


SECTIONS = re.findall(r"^\[(.+)\]\n((?:.+\n)+)", (HERE / "released.txt").read_text(), re.MULTILINE)
NAMES = {module: lines.splitlines() for module, lines in SECTIONS if has_host(module)}
MODULES = list(filter(has_host, (HERE / "released_modules.txt").read_text().split()))

EDITS = """
--update-edges a=b c=d | --rename a=b | --unroll-function f | --unroll f | --remove-function f
| --remove-function f 1 0 | --remove-dropout-layer | --remove-dropout | --remove-lm-head-layer
| --remove-lm-head | --add-initializer w w.npy | --convert-constants-to-initializers
| --convert-constants-to-initializers 4 | --constants-to-initializers | --clear-metadata
| --fold-transpose-initializers | --fold-transposes | --external-data | --embedded
| --no-external-data | --no-progress
"""


def parameters(signature):
    return [(each.name, each.kind, each.default) for each in signature.parameters.values()]


def assert_takes(function, released):
    """Parameters may be added at the end, if they have a default."""
    expected = parameters(inspect.signature(eval(f"lambda {released}: None")))
    found = parameters(inspect.signature(function))
    assert found[: len(expected)] == expected, function
    assert all(default is not inspect.Parameter.empty for *_, default in found[len(expected) :])


@pytest.mark.parametrize("module", NAMES)
def test_names_and_parameters(module):
    for line in NAMES[module]:
        name, signature, bases = re.fullmatch(r"([\w.]+)(?:\((.*)\)| < (.+))?", line).groups()
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if signature is not None:
            assert_takes(found, signature)
        if bases:
            assert set(bases.split()) <= {base.__name__ for base in found.__mro__}


def test_every_module_still_imports():
    for name in MODULES:
        parent, _, child = name.rpartition(".")
        module = importlib.import_module(name)
        assert not parent or getattr(importlib.import_module(parent), child) is module


def test_targets_and_their_status():
    released = ["onnx", "opset13", "onnx_helper", "arm", "nnapi", "map"]
    lowerkit.unpatch(*released)
    for name in released:
        status = lowerkit.status()[name]
        state, reason, calls, fallbacks, reasons = status
        assert (state, reason, status.declined, status.untested) == ("off", "not patched", "", "")
        assert (type(calls), fallbacks) == (int, sum(reasons.values()))
        assert status == lowerkit.TargetStatus(*status)
        assert status._replace(calls=3)._asdict()["calls"] == 3


def test_extras():
    assert {"onnx", "onnx-edit", "arm", "nnapi", "map"} <= set(PROJECT["optional-dependencies"])


@pytest.mark.parametrize("flag", [flag.split() for flag in EDITS.split("|")], ids=" ".join)
def test_flags_of_edit(flag, tmp_path, capsys):
    assert cli.main(["edit", str(tmp_path / "absent"), str(tmp_path / "out"), *flag]) == 1
    assert "No such file" in capsys.readouterr().err


@pytest.mark.parametrize("start", [["job.py"], ["-m", "job"]])
def test_flags_of_run(start, tmp_path):
    (tmp_path / "job.py").write_text("import sys; print(sys.argv[1:])")
    flags = "--only", "onnx", "--only", "map", "--verify", "--no-progress"
    result = python("-m", "lowerkit", "run", *flags, *start, "-x", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "['-x']\n")


def test_environment_variables():
    code = "from lowerkit import _C, settings; print(_C.CPU_TIER, settings.progress_is_allowed())"
    variables = {"LOWERKIT_CPU": "portable", "LOWERKIT_PROGRESS": "0"}
    assert output_of(code, env=variables) == "portable False"


def test_the_command_that_prints_the_rule_tables():
    guide = (HERE.parents[1] / "docs" / "opset13-operators.md").read_text()
    assert python("-m", "lowerkit.onnx.rule_tables").stdout == guide
