"""`optimum-cli export onnx` writes the same files under `lowerkit run`. See `make clients`."""

import hashlib
import os
import re
import subprocess
import sys

import pytest

BIN = os.path.dirname(sys.executable)
JOBS = {
    "an encoder": ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction", 1, {}),
    "a decoder with past": ("distilbert/distilgpt2", "text-generation-with-past", 1, {}),
    "whisper": ("openai/whisper-tiny", "automatic-speech-recognition-with-past", 3, {}),
    # The way that optimum takes for a model above 2 GB.
    "a decoder with a data file": (
        "distilbert/distilgpt2",
        "text-generation-with-past",
        1,
        {"FORCE_ONNX_EXTERNAL_DATA": "1"},
    ),
}


def export(start, model, task, folder, variables):
    """Returns a digest of each file, and what the command wrote to stderr."""
    # optimum names the weights of a merged decoder in the order of a set.
    settings = {"PYTHONHASHSEED": "0", "PATH": os.pathsep.join([BIN, os.defpath])}
    words = ["--model", model, "--task", task, "--library-name", "transformers", folder]
    done = subprocess.run(
        [*start, "optimum-cli", "export", "onnx", *words],
        env=os.environ | settings | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    digests = {}
    for path in folder.iterdir():
        digests[path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
        path.unlink()
    return digests, done.stderr


@pytest.mark.parametrize("job", JOBS)
def test_the_files_are_stocks(tmp_path, job):
    model, task, exports, variables = JOBS[job]
    expected, _ = export([], model, task, tmp_path, variables)
    found, log = export(["lowerkit", "run"], model, task, tmp_path, variables)
    assert found == expected
    assert sum(name.endswith(".onnx") for name in found) >= exports
    assert any(name.endswith("_data") for name in found) == bool(variables)
    served = rf"accelerated onnx \({exports} calls?\), onnx_io \(\d+ calls?\).*fell back on nothing"
    assert re.search(served, log.splitlines()[-1]), log


def test_verify_compares_optimums_export_with_stocks(tmp_path):
    model, task, _, variables = JOBS["an encoder"]
    _, log = export(["lowerkit", "run", "--verify"], model, task, tmp_path, variables)
    assert "compared 1 export: 1 with the same bytes as stock" in log
