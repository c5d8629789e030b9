"""`lowerkit edit --to float16` beside onnxruntime's converter and onnxconverter-common."""

import contextlib
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch.utils import _pytree as pytree

import lowerkit
from benchmarks import harness, jobs, models, onnx_edit, processes
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper

EXPORTERS = {"default": True, "dynamo=False": False}
ROWS, TOKENS = 8, 128

_PEER = """
import sys, warnings, onnx
from {} import convert_float_to_float16
warnings.simplefilter("ignore")
onnx.save(convert_float_to_float16(onnx.load(sys.argv[1]), keep_io_types=True), sys.argv[2])
"""
TOOLS = {
    "lowerkit": lambda *paths: ("-m", "lowerkit", "edit", *paths, "--to", "float16"),
    "onnxruntime": lambda *paths: ("-c", _PEER.format("onnxruntime.transformers.float16"), *paths),
    "onnxconverter-common": lambda *paths: ("-c", _PEER.format("onnxconverter_common"), *paths),
}


@contextlib.contextmanager
def exported(job: jobs.Job, dynamo: bool) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        with lowerkit.patched(), warnings.catch_warnings(action="ignore"):
            jobs.export(job, path := Path(folder) / "model.onnx", dynamo=dynamo)
        yield path


def convert(tool: str, source: Path) -> tuple[processes.Cost, Path]:
    target = source.with_name("converted.onnx")
    for old in source.parent.glob("converted.*"):
        old.unlink()
    return processes.python(*TOOLS[tool](source, target)), target


def median_costs(tools: list[str], source: Path) -> dict[str, processes.Cost]:
    runs = [[convert(tool, source)[0] for tool in tools] for _ in range(3)]
    return {
        tool: processes.Cost(statistics.median(c.seconds for c in own), max(c.peak_mb for c in own))
        for tool, own in zip(tools, zip(*runs, strict=True), strict=True)
    }


def info_seconds(source: Path) -> str:
    runs = (processes.python("-m", "lowerkit", "info", source).seconds for _ in range(3))
    return f"{statistics.median(runs):.2f}"


def cost_rows() -> Iterator[list[str]]:
    def cell(cost: processes.Cost, ours: processes.Cost) -> str:
        ratio = "" if cost is ours else f" ({cost.seconds / ours.seconds:.1f}x)"
        return f"{cost.seconds:.2f} s{ratio}, {cost.peak_mb:,.0f} MB"

    def row(label: str, source: Path, tools: list[str]) -> list[str]:
        size = sum(file.stat().st_size for file in source.parent.iterdir())
        costs = median_costs(tools, source)
        cells = [cell(costs[tool], costs["lowerkit"]) if tool in costs else "" for tool in TOOLS]
        return [label, f"{size / 1e6:,.0f}", *cells, info_seconds(source)]

    job = jobs.NETWORKS["SmolLM2-135M"](None)
    for exporter, dynamo in EXPORTERS.items():
        with exported(job, dynamo) as source:
            yield row(f"SmolLM2-135M, {exporter}", source, list(TOOLS))
    stack, inputs = models.linear_stack(60)
    with exported(jobs.Job(stack, lambda *_: inputs), True) as source:
        yield row("60 linear layers", source, ["lowerkit"])


def growth_rows() -> Iterator[list[str]]:
    edits = {
        "convert_precision": lambda model: DynamoOnnxHelper(model).convert_precision("float16"),
        "keep_outputs": lambda model: DynamoOnnxHelper(model).keep_outputs(["y"]),
    }
    small, large = (
        onnx_edit.milliseconds(edits, onnx_edit.chain(scale * onnx_edit.NODES)) for scale in (1, 10)
    )
    for name in edits:
        yield [
            name,
            f"{small[name]:.0f}",
            f"{large[name]:.0f}",
            f"{large[name] / small[name]:.1f}x",
        ]


def inputs_of(job: jobs.Job) -> list[Any]:
    """A cache holds what the model itself gives for some earlier tokens."""
    torch.manual_seed(1)
    inputs = job.inputs_of(ROWS, TOKENS)
    if isinstance(job.model, jobs.WithCache):
        tokens, mask, past = job.inputs_of(ROWS, jobs.PAST)
        empty = pytree.tree_map(lambda tensor: tensor[:, :, :0], past)
        with torch.no_grad():
            inputs = *inputs[:2], job.model(tokens, mask[:, : jobs.PAST], empty)[1]
    return [tensor.numpy() for tensor in pytree.tree_leaves(inputs)]


def first_output(path: Path, inputs: list[Any]) -> Any:
    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))[0].astype(np.float64)


def error_cell(tool: str, source: Path, inputs: list[Any], expected: Any) -> str:
    try:
        target = convert(tool, source)[1]
        if tool == "lowerkit":
            onnx.checker.check_model(target, full_check=True)
        errors = first_output(target, inputs) - expected
    except Exception:
        if tool == "lowerkit":
            raise
        return "does not run"
    return f"{np.linalg.norm(errors) / np.linalg.norm(expected):.2e}"


def error_rows() -> Iterator[list[str]]:
    for name, make in jobs.NETWORKS.items():
        inputs = inputs_of(job := make(None))
        for exporter, dynamo in EXPORTERS.items():
            with exported(job, dynamo) as source:
                expected = first_output(source, inputs)
                yield [name, exporter, *(error_cell(t, source, inputs, expected) for t in TOOLS)]


def costs() -> None:
    header = ["Model", "MB", *TOOLS, "`lowerkit info`, seconds"]
    harness.print_table("To float16, as a whole process", header, cost_rows())


def growth() -> None:
    header = ["Edit", f"{onnx_edit.NODES:,} nodes", f"{10 * onnx_edit.NODES:,} nodes", "Growth"]
    harness.print_table("Converting and cutting ten times the nodes, ms", header, growth_rows())


def errors() -> None:
    harness.print_table("Errors in float16", ["Model", "Exporter", *TOOLS], error_rows())


def main() -> None:
    costs()
    growth()
    errors()
