"""Models above 2 GB. This needs about 12 GB of memory and 5 GB of disk."""

import tempfile
from pathlib import Path

import onnx
import torch

from benchmarks import default_exporter, demo, harness, models

LAYER_BYTES = 4096 * 4096 * 4
LARGE = 38  # layers, which make 2.55 GB


def prepare_traced(layers: int) -> default_exporter.Work:
    example = models.linear_stack(layers)
    return lambda folder: torch.onnx.export(*example, str(folder / "model.onnx"), dynamo=False)


def prepare_save(layers: int) -> default_exporter.Work:
    program = default_exporter.export(models.linear_stack(layers))
    return lambda folder: program.save(folder / "model.onnx", external_data=True)


def is_accepted(path: Path) -> bool:
    onnx.checker.check_model(path)
    return demo.error_against_eager(models.linear_stack(LARGE), path) < demo.TOLERANCE


def large_row(label: str, prepare: harness.Prepare) -> list[str]:
    results, counts = [], []
    for targets in ((), ("onnx",)):
        with tempfile.TemporaryDirectory() as folder:
            with harness.worker(harness.Rival(prepare, (LARGE,), targets)) as run:
                results.append([run(Path(folder))])
            counts.append(str(len(list(Path(folder).iterdir()))))
            accepted = targets and is_accepted(Path(folder, "model.onnx"))
    return [label, *harness.comparison(*results), " / ".join(counts), "yes" if accepted else "NO"]


def growth_row(layers: int) -> list[str]:
    size = layers * LAYER_BYTES
    rivals = {
        "lowerkit": harness.Rival(prepare_save, (layers,), ("onnx",)),
        "plain": harness.Rival(default_exporter.prepare_plain_write, (size,)),
    }
    ours, plain = harness.run_in_turns(rivals, rounds=3).values()
    rates = [f"{harness.median_seconds(results) / size * 1e9:.2f}" for results in (ours, plain)]
    return [f"{size / 1e9:.1f}", *rates, harness.highest_peak(ours)]


def main() -> None:
    cases = [("TorchScript, whole export", prepare_traced), ("Default, saving", prepare_save)]
    header = ["Exporter", *harness.COMPARISON, "Files", "Checker and onnxruntime accept"]
    harness.print_table("A 2.5 GB model", header, (large_row(*case) for case in cases))
    header = ["GB", "Seconds per GB", "Plain write, seconds per GB", "Extra peak MB"]
    harness.print_table("Growth of saving", header, map(growth_row, (6, 24, 60)))
