"""Exports one model with stock and with lowerkit, and checks the result in onnxruntime."""

import argparse
import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch

from benchmarks import first_export, harness, jobs, models, torchscript

OPSET = 17  # of the TorchScript exporter
TOLERANCE = 1e-3
LAYERS = 30
OTHER_ROWS, OTHER_TOKENS = 3, 23


class Demo(NamedTuple):
    title: str
    prepare: harness.Prepare
    arguments: tuple[object, ...]
    example: Callable[[], models.Example]  # what onnxruntime is checked on
    checked_on: str = ""


def error_against_eager(example: models.Example, path: Path) -> float:
    """The largest difference, as a share of the largest output."""
    model, inputs = example
    with torch.no_grad():
        expected = model(*inputs).numpy()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    actual = session.run(None, dict(zip(names, (x.numpy() for x in inputs), strict=False)))[0]
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def job_of(name: str | None, layers: int | None) -> jobs.Job:
    return jobs.from_hub(name, layers) if name else jobs.built_in_decoder(layers or LAYERS)


def prepare(name: str | None, layers: int | None) -> Callable[[Path], object]:
    return first_export.exporting(job_of(name, layers))


def with_default_exporter(name: str | None, layers: int | None) -> Demo:
    def example() -> models.Example:
        job = job_of(name, layers)
        return job.model, job.inputs_of(OTHER_ROWS, OTHER_TOKENS)

    model = name or f"a built-in Llama-like decoder of {layers or LAYERS} layers"
    title = f"{model} with torch.onnx.export and dynamic sizes"
    return Demo(title, prepare, (name, layers), example, " at another size")


def with_torchscript(name: str | None) -> Demo:
    model, name = name or "a built-in network of BERT-base's size", name or "encoder"
    title = f"{model} with torch.onnx.export(dynamo=False)"
    return Demo(title, torchscript.prepare, (name, OPSET), lambda: models.load(name))


def show(demo: Demo) -> int:
    print(f"Exporting {demo.title}", flush=True)
    results = []
    for label, targets in (("stock", ()), ("lowerkit", torchscript.TARGETS)):
        with tempfile.TemporaryDirectory() as folder:
            with harness.worker(harness.Rival(demo.prepare, demo.arguments, targets)) as run:
                results.append(result := run(Path(folder)))
            size = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
            print(
                f"  {label:<9}{result.seconds:6.2f} s {result.peak_mb:6.0f} MB extra peak memory"
                f" {size:6.0f} MB written",
                flush=True,
            )
            if targets:
                error = error_against_eager(demo.example(), Path(folder, "model.onnx"))
    stock, ours = results
    same, agrees = stock.digest == ours.digest, error < TOLERANCE
    print(f"Speed-up: {stock.seconds / ours.seconds:.1f}x")
    print(f"The bytes match: {'yes' if same else 'NO'}")
    verdict = f"{'yes' if agrees else 'NO'} (error {error:.1e})"
    print(f"onnxruntime agrees with PyTorch{demo.checked_on}: {verdict}")
    return 0 if same and agrees and ours.calls else 1


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.demo", description=__doc__)
    parser.add_argument("model", nargs="?", help="a model on the Hugging Face hub")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--torchscript", action="store_true", help="export with dynamo=False")
    choice.add_argument("--layers", type=int, help="cut the model to this many, for a quick look")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if options.torchscript:
        return show(with_torchscript(options.model))
    return show(with_default_exporter(options.model, options.layers))


if __name__ == "__main__":
    sys.exit(main())
