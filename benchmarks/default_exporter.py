"""The saving step of the default exporter: ONNXProgram.save."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import harness, models

Work = Callable[[Path], object]


def export(example: models.Example) -> torch.onnx.ONNXProgram:
    logging.disable(logging.WARNING)
    return torch.onnx.export(*example, verbose=False)


def prepare_save(dtype: torch.dtype, external: bool) -> Work:
    program = export(models.from_hub(models.BERT, dtype))
    return lambda folder: program.save(folder / "model.onnx", external_data=external)


def prepare_plain_write(size: int) -> Work:
    data = b"\1" * size
    return lambda folder: (folder / "plain").write_bytes(data)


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


def main() -> None:
    cases = [(d, external) for d in (torch.float32, torch.bfloat16) for external in (True, False)]
    header = ["Weights", *harness.COMPARISON, "Against a plain write"]
    harness.print_table("Saving BERT-base", header, (save_row(*case) for case in cases))
