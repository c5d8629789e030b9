"""torch.onnx.export with its default exporter, and ONNXProgram.save."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import harness, models

Work = Callable[[Path], object]


def export(example: models.Example, *destination: Path) -> torch.onnx.ONNXProgram:
    logging.disable(logging.WARNING)
    return torch.onnx.export(*example, *destination, verbose=False)


def prepare_save(dtype: torch.dtype, external: bool) -> Work:
    program = export(models.from_hub(models.BERT, dtype))
    return lambda folder: program.save(folder / "model.onnx", external_data=external)


def prepare_plain_write(size: int) -> Work:
    data = b"\1" * size
    return lambda folder: (folder / "plain").write_bytes(data)


def prepare_export(name: str) -> Work:
    example = models.load(name)
    # Both rivals import the exporter before the clock starts.
    export(models.tiny())
    return lambda folder: export(example, folder / "model.onnx")


def save_row(dtype: torch.dtype, external: bool) -> list[str]:
    size = sum(weight.nbytes for weight in models.from_hub(models.BERT, dtype)[0].parameters())
    rivals = {
        "stock": harness.Rival(prepare_save, (dtype, external)),
        "lowerkit": harness.Rival(prepare_save, (dtype, external), ("onnx",)),
        "plain": harness.Rival(prepare_plain_write, (size,)),
    }
    stock, ours, plain = harness.run_in_turns(rivals, rounds=5).values()
    ratio = harness.median_seconds(ours) / harness.median_seconds(plain)
    label = f"{str(dtype).removeprefix('torch.')}, {'external' if external else 'embedded'}"
    return [label, *harness.comparison(stock, ours), f"{ratio:.2f}x"]


def export_row(label: str, name: str, rounds: int) -> list[str]:
    results = harness.against_stock("onnx", prepare_export, name, rounds=rounds)
    return [label, *harness.comparison(*results)]


def main() -> None:
    cases = [(d, external) for d in (torch.float32, torch.bfloat16) for external in (True, False)]
    header = ["Weights", *harness.COMPARISON, "Against a plain write"]
    harness.print_table("Saving BERT-base", header, (save_row(*case) for case in cases))
    exports = [("BERT-base", models.BERT, 3), ("Second export of a small model", "tiny", 11)]
    rows = (export_row(*case) for case in exports)
    harness.print_table("Default exporter, export and save", ["Model", *harness.COMPARISON], rows)
