"""What lowerkit says about the hosts' releases, and the matrix that tests them."""

import importlib
import re
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch

import lowerkit
from lowerkit import _cli
from lowerkit import _hooks as hooks
from lowerkit._patching import releases, switches
from support import hosts, python, served_by

ROOT = Path(__file__).parents[2]
MATRIX = ROOT / "tools" / "matrix.py"
ENVIRONMENTS = runpy.run_path(str(MATRIX))["ENVIRONMENTS"]


def _targets_in(folders):
    return {"arm", "executorch"} if "tests/lowering" in folders else {"arm"}


# Each environment's releases, and the targets whose tests run in it.
RUNS = [(hosts.PINS, set(hooks.TARGETS))] + [
    (
        dict(package.split("==") for package in environment.packages.split()),
        set(hooks.TARGETS) if environment.tests == "tests" else _targets_in(environment.tests),
    )
    for environment in ENVIRONMENTS.values()
]


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(switches, "_warned", set())


def use_hooks(monkeypatch, *table):
    for module in hooks, switches:
        monkeypatch.setattr(module, "HOOKS", table)


def export(path):
    torch.onnx.export(torch.nn.ReLU(), (torch.ones(2),), path, dynamo=False)


@pytest.mark.parametrize("target", hooks.TARGETS)
def test_the_tested_releases_are_those_that_the_matrix_runs(target):
    for package, tested in releases.TESTED[target].items():
        run = {pins[package] for pins, targets in RUNS if target in targets and package in pins}
        assert set(tested) == (run - {"2.16.0"} if target == "nnapi" else run)


def test_the_guide_has_a_row_for_each_environment():
    guide = (ROOT / "docs" / "compatibility.md").read_text()
    for name, (pins, _) in zip(["CI", *(f"`{n}`" for n in ENVIRONMENTS)], RUNS, strict=True):
        row = re.search(rf"^\| {name} \|.*", guide, re.MULTILINE)[0]
        shown = ["torch", "executorch", "tosa-tools", "numpy", "onnx", "onnxscript", "onnxruntime"]
        assert all(f" {pins[package]} " in row for package in shown if package in pins), row


@pytest.mark.parametrize(
    ("version", "untested"),
    [("2.13.0+cu130", ""), ("2.13.1", "torch 2.13.1"), ("3.0.0.dev1", "torch 3.0.0.dev1")],
)
def test_an_untested_release_is_served_and_named(version, untested, monkeypatch, tmp_path):
    export(tmp_path / "stock.onnx")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with (
        warnings.catch_warnings(action="error", category=RuntimeWarning),
        served_by("opset13_nodes"),
    ):
        export(tmp_path / "ours.onnx")
        state, reason, *_ = status = lowerkit.status()["opset13"]
        summary = _cli.summary()
    assert (len(status), state, status.untested) == (5, "active", untested)
    assert reason == (untested and f"untested with {untested}")
    assert re.search(rf"accelerated [^;]*opset13 \(\S+ calls?{reason and ', '}{reason}\)", summary)
    assert lowerkit.status()["opset13"].untested == ""


def test_a_target_warns_once_however_many_of_its_hooks_decline(monkeypatch):
    modules = {hook.name: importlib.import_module(hook.host) for hook in hooks.hooks_of("onnx")}
    monkeypatch.setattr(modules["torchscript_export"], "_export", lambda: None)
    monkeypatch.setattr(modules["onnx_export"], "export_compat", lambda: None)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("3.0.0"))
    with pytest.warns(RuntimeWarning, match="leaves this to stock") as caught:
        lowerkit.patch("onnx")
    status = lowerkit.status()["onnx"]
    assert len(caught) == 1
    assert status.declined.count("was expected") == 2
    assert status.reason.startswith(f"{status.declined}; untested with torch 3.0.0")


def test_a_module_that_has_moved_declines_with_a_warning(monkeypatch):
    importlib.import_module("torch.onnx")
    use_hooks(monkeypatch, *hooks.HOOKS, hooks.Hook("moved", "torch.onnx.moved.away", "opset13"))
    with pytest.warns(RuntimeWarning, match="moved.away: this release has no such module"):
        lowerkit.patch("opset13")
    assert lowerkit.status()["opset13"].state == "active"


def test_a_feature_that_the_host_has_dropped_declines_quietly(monkeypatch):
    others = [hook for hook in hooks.HOOKS if hook.owner != "nnapi"]
    use_hooks(monkeypatch, *others, hooks.Hook("gone", "torch.backends.gone.x", "nnapi"))
    with warnings.catch_warnings(action="error"):
        lowerkit.patch("nnapi")
    status = lowerkit.status()["nnapi"]
    assert status.state == "declined"
    assert status.declined == "gone: torch.backends.gone.x: this release has no such module"


def test_a_hook_for_newer_releases_stays_off_without_a_warning(monkeypatch):
    newer = hooks.Hook("newer", "torch", "map", since="torch 99.1")
    use_hooks(monkeypatch, *hooks.HOOKS, newer)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        lowerkit.patch("map")
    status = lowerkit.status()["map"]
    assert (status.state, status.declined) == ("active", "")
    assert status.hooks["newer"][:2] == ("off", "it needs torch 99.1 or later")


def test_a_test_that_would_skip_with_the_pinned_hosts_is_refused():
    with pytest.raises(AssertionError, match="would skip"):
        hosts.needs("torch>=99", "of the future")


@pytest.mark.sweep
def test_the_matrix_names_what_would_not_install_and_removes_it(tmp_path):
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    result = python(MATRIX, "--folder", tmp_path, "torch-2.9", env=offline)
    assert result.returncode == 1
    assert re.fullmatch(r"torch-2.9 +would not install \(\d+ s\)", result.stdout.splitlines()[-1])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.sweep
@hosts.needs("onnxruntime>=1.21", "the code that is changed")
def test_the_command_that_shows_how_a_fingerprint_has_changed(tmp_path):
    """The other environment is this one, in which one module has another text."""
    stock = importlib.import_module("onnxruntime.transformers.dynamo_onnx_helper").__file__
    text = Path(stock).read_text().replace("nodes_to_remove = []", "nodes_to_remove = [1]", 1)
    (tmp_path / "changed.py").write_text(f"# A comment does not count.\n{text}")
    (tmp_path / "sitecustomize.py").write_text(
        "import importlib.util, sys, types\n"
        "def find_spec(name, *_):\n"
        "    if name.endswith('transformers.dynamo_onnx_helper'):\n"
        f"        return importlib.util.spec_from_file_location(name, '{tmp_path}/changed.py')\n"
        "sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))\n"
    )
    other = tmp_path / "python"
    other.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}:$PYTHONPATH exec {sys.executable} "$@"\n')
    other.chmod(0o755)
    result = python(ROOT / "tools" / "fingerprints.py", other)
    assert result.returncode == 1, result.stderr
    assert re.search(r"helper_methods.py:\d+: .*: \w{10} is NEW", result.stdout)
    assert re.search(r"\n- +nodes_to_remove = \[\]\n\+ +nodes_to_remove = \[1\]\n", result.stdout)
    assert "Fingerprints: 1 new, 0 changed, but known" in result.stdout
