"""Exports one model with stock and with lowerkit, and checks the result in onnxruntime."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from benchmarks import harness, models, torchscript

OPSET = 17
TOLERANCE = 1e-3


def error_against_eager(example: models.Example, path: Path) -> float:
    """The largest difference, as a share of the largest output."""
    model, inputs = example
    with torch.no_grad():
        expected = model(*inputs).numpy()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    actual = session.run(None, dict(zip(names, (x.numpy() for x in inputs), strict=False)))[0]
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def main(name: str = "encoder") -> int:
    title = "a built-in network of BERT-base's size" if name == "encoder" else name
    print(f"Exporting {title} with torch.onnx.export(dynamo=False)", flush=True)
    results = []
    for label, targets in (("stock", ()), ("lowerkit", torchscript.TARGETS)):
        rival = harness.Rival(torchscript.prepare, (name, OPSET), targets)
        with tempfile.TemporaryDirectory() as folder:
            with harness.worker(rival) as run:
                results.append(result := run(Path(folder)))
            size = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
            print(
                f"  {label:<9}{result.seconds:6.2f} s {result.peak_mb:6.0f} MB extra peak memory"
                f" {size:6.0f} MB written",
                flush=True,
            )
            if targets:
                error = error_against_eager(models.load(name), Path(folder, "model.onnx"))
    stock, ours = results
    same, agrees = stock.digest == ours.digest, error < TOLERANCE
    print(f"Speed-up: {stock.seconds / ours.seconds:.1f}x")
    print(f"The bytes match: {'yes' if same else 'NO'}")
    print(f"onnxruntime agrees with PyTorch: {'yes' if agrees else 'NO'} (error {error:.1e})")
    return 0 if same and agrees and ours.calls else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:2]))
