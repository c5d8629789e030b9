"""Weights that an export computes, and very many small ones."""

import functools
import io
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir
import torch
from torch import nn
from torch.onnx._internal.exporter._core import TorchTensor

from benchmarks import harness, models

Work = Callable[[Path], object]


def conv_stack() -> models.Example:
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(1024, 1024, 3, padding=1), nn.BatchNorm2d(1024), nn.ReLU())
        for _ in range(6)
    ]
    for block in blocks:
        nn.init.uniform_(block[1].running_var, 0.5, 2)
    return nn.Sequential(*blocks).eval(), (torch.randn(1, 1024, 8, 8),)


NETWORKS = {
    "ResNet-50": functools.partial(models.from_hub, models.RESNET),
    "226 MB of Conv2d and BatchNorm2d": conv_stack,
}


def prepare_export(name: str, dynamo: bool) -> Work:
    example = NETWORKS[name]()
    export = functools.partial(torch.onnx.export, dynamo=dynamo, verbose=False)
    export(*models.tiny(), io.BytesIO())  # both rivals import the exporter before the clock starts
    return lambda folder: export(*example, str(folder / "model.onnx"))


def export_row(name: str, dynamo: bool) -> list[str]:
    targets = ("onnx",) if dynamo else ("onnx", "opset13")
    results = harness.against_stock(targets, prepare_export, name, dynamo, rounds=3)
    return [name, "default" if dynamo else "TorchScript", *harness.comparison(*results)]


def prepare_save(size: int, external: bool) -> Work:
    tensors = (TorchTensor(torch.full((size // 4,), float(n))) for n in range(100_000))
    values = [
        ir.Value(name=f"w{n}", type=ir.TensorType(t.dtype), shape=t.shape, const_value=t)
        for n, t in enumerate(tensors)
    ]
    graph = ir.Graph([], [], nodes=[], initializers=values, opset_imports={"": 20}, name="many")
    program = torch.onnx.ONNXProgram(ir.Model(graph, ir_version=10), None)
    return lambda folder: program.save(folder / "model.onnx", external_data=external)


def save_row(size: int, external: bool) -> list[str]:
    results = harness.against_stock("onnx", prepare_save, size, external, rounds=3)
    return [
        f"{size} bytes, {'external' if external else 'embedded'}",
        *harness.comparison(*results),
    ]


def exports() -> None:
    rows = (export_row(name, dynamo) for name in NETWORKS for dynamo in (True, False))
    harness.print_table("Folding batch norms", ["Model", "Exporter", *harness.COMPARISON], rows)


def saves() -> None:
    rows = (save_row(size, external) for size in (16, 512) for external in (False, True))
    harness.print_table("Saving 100,000 initializers", ["Each", *harness.COMPARISON], rows)


def main() -> None:
    exports()
    saves()
