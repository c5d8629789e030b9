"""torch.onnx.export(dynamo=False) on hub models with their real weights."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

from benchmarks import harness, models

# What `lowerkit.patch()` turns on for this exporter.
TARGETS = ("onnx", "opset13")

# Each model with its opset, and the rounds to run.
CASES = [
    (models.BERT, 13, 5),
    ("openai-community/gpt2", 14, 5),
    (models.SMOLLM, 14, 3),
    (models.RESNET, 13, 7),
    ("tiny", 13, 301),
]


def prepare(name: str, opset: int) -> Callable[[Path], object]:
    model, inputs = models.load(name)
    # Both rivals import the exporter before the clock starts.
    torch.onnx.export(*models.tiny(), io.BytesIO(), dynamo=False)
    return lambda folder: torch.onnx.export(
        model, inputs, str(folder / "model.onnx"), dynamo=False, opset_version=opset
    )


def row(name: str, opset: int, rounds: int, note: str = "") -> list[str]:
    results = harness.against_stock(TARGETS, prepare, name, opset, rounds=rounds)
    return [f"{name} ({opset}){note}", *harness.comparison(*results)]


def huge_page_row() -> list[str]:
    """Much of stock's time goes to page faults, which this setting makes cheap."""
    with mock.patch.dict(os.environ, GLIBC_TUNABLES="glibc.malloc.hugetlb=1"):
        return row(*CASES[0], note=", huge-page malloc")


def main() -> None:
    cases = [case for case in CASES if case[0] != models.RESNET]  # the weights suite has that
    rows = (row(*case) if case else huge_page_row() for case in [*cases, None])
    harness.print_table("TorchScript exporter", ["Model (opset)", *harness.COMPARISON], rows)
