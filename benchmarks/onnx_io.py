"""onnx's own load, save, checker and shape inference, as whole processes."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import lowerkit
from benchmarks import commands, harness

# Around each job. It fails if a job that should gain has not taken the fast path.
PROGRAM = """
import sys, onnx
from onnx.checker import check_model
from onnx.shape_inference import infer_shapes, infer_shapes_path
source, out = sys.argv[1], sys.argv[2] + "/model.onnx"
{}
if lowerkit := sys.modules.get("lowerkit"):
    status = lowerkit.status()["onnx_io"]
    assert status.calls >= {} and not status.fallbacks, status
"""
ALL_THREE = "check_model(model := onnx.load(source)); onnx.save(model, out)"
WITH_DATA = "onnx.save(onnx.load(source), out, save_as_external_data=True, location='data')"
MANY = "model = onnx.load(source)\nfor n in range(1000): onnx.save(model, f'{out}{n}')"
# The model, the work, its code, and the calls that lowerkit must serve.
JOBS = [
    ("BERT-base", "`load`, `check_model` and `save`", ALL_THREE, 3),
    ("BERT-base", "`load`", "onnx.load(source)", 1),
    ("BERT-base", "`check_model` of the path, in full", "check_model(source, True)", 1),
    ("BERT-base", "`infer_shapes_path`", "infer_shapes_path(source, out)", 1),
    (
        "BERT-base",
        "`load`, `infer_shapes` and `save`",
        "onnx.save(infer_shapes(onnx.load(source)), out)",
        3,
    ),
    ("BERT-base", "`load`, and `save` with a data file", WITH_DATA, 2),
    ("ResNet-50", "`load`, `check_model` and `save`", ALL_THREE, 3),
    ("100,000 nodes", "`load`, `check_model` and `save`", ALL_THREE, 1),
    ("10 nodes", "`save` to 1,000 new files", MANY, 1000),
    ("10 nodes", "`save` to one file, 1,000 times", MANY.replace("{n}", ""), 1000),
]


def write_model(name: str, path: Path) -> None:
    import onnx
    import torch

    from benchmarks import models

    if name.endswith("nodes"):
        count, helper = int(name.split()[0].replace(",", "")), onnx.helper
        nodes = [helper.make_node("Relu", [f"v{n}"], [f"v{n + 1}"]) for n in range(count)]
        ends = ([helper.make_tensor_value_info(f"v{n}", 1, [4])] for n in (0, count))
        onnx.save(helper.make_model(helper.make_graph(nodes, "chain", *ends)), path)
        return
    model, inputs = models.load({"BERT-base": models.BERT, "ResNet-50": models.RESNET}[name])
    with lowerkit.patched("onnx"), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, inputs, path, dynamo=False)


def rows(folder: Path) -> Iterator[list[str]]:
    for name, work, code, calls in JOBS:
        if not (source := folder / f"{name}.onnx").exists():
            write_model(name, source)
        words = "-c", PROGRAM.format(code, calls), source
        cells = commands.comparison(lambda out, words=words: [*words, out], rounds=3)
        yield [name, f"{source.stat().st_size / 1e6:.0f}", work, *cells]


def main() -> None:
    commands.use_compiled_modules()
    with tempfile.TemporaryDirectory() as folder:
        header = ["Model", "File MB", "Work", *harness.COMPARISON]
        harness.print_table("onnx's own functions, whole processes", header, rows(Path(folder)))
