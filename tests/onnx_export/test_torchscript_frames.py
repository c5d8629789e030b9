"""lowerkit's frames reach neither a verbose model nor the place of a warning."""

import contextlib
import copy
import warnings

import pytest
import torch

import lowerkit
from support import jit, python, served_by
from support.onnx_files import Computed, traced_bytes

TARGETS = [("onnx",), ("opset13",), ("onnx", "opset13")]


def export(function, x, **options):
    """The exporter may change a model and its options, so each export gets its own."""
    torch.manual_seed(0)
    model = Computed(lambda self, x: self.layer(function(x)), layer=torch.nn.Linear(40, 40))
    return traced_bytes(model, (x,), **copy.deepcopy(options))


def without_and_with(targets, job):
    """Both calls have the same stack, down to the line numbers."""
    results = []
    for context in (contextlib.nullcontext(), lowerkit.patched(*targets)):
        with context:
            results.append(job())
    return results


def doubled_if_positive(x):
    return x * 2 if bool(x.sum() > 0) else x


VERBOSE = {
    "weights": (torch.relu, {}),
    "subgraphs": (lambda x: x.tile(2, 1), {}),
    "functions": (torch.relu, {"export_modules_as_functions": {torch.nn.Linear}}),
    "script": (lambda x: jit.script(doubled_if_positive)(x), {}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", VERBOSE)
@pytest.mark.parametrize("targets", TARGETS, ids="+".join)
def test_a_verbose_model_has_stocks_bytes(targets, name):
    function, options = VERBOSE[name]
    options = {"verbose": True, "opset_version": 17, **options}
    stock, ours = without_and_with(targets, lambda: export(function, torch.ones(2, 40), **options))
    assert __file__.encode() in stock
    assert ours == stock


def test_only_a_verbose_model_is_searched():
    with served_by("torchscript_stacks"):
        export(torch.relu, torch.ones(40), verbose=True)
        before = lowerkit.status()["onnx"].hooks["torchscript_stacks"].calls
        export(torch.relu, torch.ones(40))
        assert lowerkit.status()["onnx"].hooks["torchscript_stacks"].calls == before


SCRIPT = """
import hashlib, io, torch
torch.manual_seed(0)
layer, file = torch.nn.Linear(40, 40), io.BytesIO()
torch.onnx.export(layer, (torch.ones(40),), file, dynamo=False, verbose=True)
print(hashlib.sha256(file.getvalue()).hexdigest())
"""


@pytest.mark.sweep
def test_lowerkit_run_writes_and_warns_as_python_does(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    stock = python("-m", "job", cwd=tmp_path)
    ours = python("-m", "lowerkit", "run", "--verify", "-m", "job", cwd=tmp_path)
    assert (stock.returncode, ours.returncode) == (0, 0), ours.stderr
    assert ours.stdout == stock.stdout
    assert ours.stderr.startswith(stock.stderr)
    assert "accelerated onnx (1 call)" in ours.stderr
    assert "1 with the same bytes as stock" in ours.stderr


DYNAMIC = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
WARNING = {
    "opset": (lambda x: x + 1, {"opset_version": 21}),
    "axis names": (lambda x: x + 1, {"input_names": ["x"], "dynamic_axes": {"x": [0], "y": [0]}}),
    "training": (lambda x: x + 1, {"training": torch.onnx.TrainingMode.TRAINING}),
    "tracer": (doubled_if_positive, {}),
    "from C++": (lambda x: torch.nn.functional.pad(x, (1, -1)), {}),
    "squeeze": (lambda x: x.squeeze(1), {}),
    "second try": (lambda x: torch.nn.functional.instance_norm(x.unflatten(1, (2, 2))), DYNAMIC),
}


@pytest.mark.parametrize("name", WARNING)
@pytest.mark.parametrize("targets", TARGETS, ids="+".join)
def test_warnings_have_stocks_words_class_file_and_line(targets, name):
    function, options = WARNING[name]

    def job():
        with warnings.catch_warnings(record=True, action="always") as caught:
            export(function, torch.ones(2, 4, 40), **options)
        return {(str(each.message), each.category, each.filename, each.lineno) for each in caught}

    stock, ours = without_and_with(targets, job)
    assert any(not issubclass(category, DeprecationWarning) for _, category, *_ in stock)
    assert ours == stock
