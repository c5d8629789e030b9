"""A process's first export with the default exporter. Run as a module, it takes single rows."""

import functools
import importlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

import lowerkit
from benchmarks import first_runs, harness, jobs, models

# Both rivals import these before the clock starts. Nothing is exported before it.
IMPORTS = (
    "torch._dynamo",
    "torch.export._trace",
    "torch.onnx._internal.exporter._compat",
    "onnxscript.function_libs.torch_lib.ops",
    "onnxscript.optimizer",
)
NARROW = {"width": 192, "words": 1000}


class Row(NamedTuple):
    label: str
    job: Callable[[int | None], jobs.Job]  # from the number of layers, if that is given
    to_onnx: bool = True


def _hub(name: str) -> Callable[[int | None], jobs.Job]:
    return functools.partial(jobs.from_hub, name)


def _static(name: str) -> Callable[[int | None], jobs.Job]:
    return lambda layers: jobs.static(jobs.from_hub(name, layers))


ROWS = {
    "smollm": Row("SmolLM2-135M, dynamic", _hub(models.SMOLLM)),
    "smollm-cache": Row(
        "SmolLM2-135M, dynamic, KV cache", lambda n: jobs.from_hub_with_cache(models.SMOLLM, n)
    ),
    "smollm-static": Row("SmolLM2-135M, static", _static(models.SMOLLM)),
    "bert": Row("BERT-base, dynamic", _hub(models.BERT)),
    "bert-static": Row("BERT-base, static", _static(models.BERT)),
    "resnet": Row("ResNet-50, static", _static(models.RESNET)),
    "whisper": Row("whisper-tiny, static", _static(models.WHISPER)),
    "capture": Row("`torch.export.export` alone, first row", _hub(models.SMOLLM), to_onnx=False),
    "tiny": Row("Three layers", lambda _: jobs.tiny()),
    "no-repeats": Row("No two calls alike, dynamic", lambda n: jobs.without_repeats(n or 60)),
    "shallow": Row("Built-in decoder, narrow", lambda n: jobs.built_in_decoder(n or 30, **NARROW)),
}


def describe(program: torch.export.ExportedProgram) -> bytes:
    from lowerkit._verify import programs

    return json.dumps(programs.describe(program)).encode()


def exporting(job: jobs.Job, to_onnx: bool = True) -> Callable[[Path], object]:
    """Imports the exporter, and returns the work to time."""
    for name in IMPORTS:
        importlib.import_module(name)
    inputs = job.inputs()
    if to_onnx:
        return lambda folder: torch.onnx.export(
            job.model, inputs, folder / "model.onnx", dynamic_shapes=job.axes, verbose=False
        )
    axes = pytree.tree_map(lambda _: torch.export.Dim.DYNAMIC, job.axes)
    return lambda _: harness.Later(
        describe, torch.export.export(job.model, inputs, dynamic_shapes=axes)
    )


def prepare(name: str, layers: int | None, is_patched: bool) -> Callable[[Path], object]:
    if is_patched:  # before the imports, as in a script
        lowerkit.patch()
    return exporting(ROWS[name].job(layers), ROWS[name].to_onnx)


def _print_growth() -> None:
    """Of lowerkit alone, since stock needs over 20 minutes for the deeper one."""
    runs = {n: first_runs.in_new_process(prepare, "shallow", n, True)[0] for n in (30, 300)}
    rows = ([str(n), f"{run.seconds:.3g}", harness.highest_peak([run])] for n, run in runs.items())
    harness.print_table("Ten times the layers", ["Layers", "lowerkit s", "Peak MB"], rows)


def main(names: Sequence[str] = (), layers: int | None = None, rounds: int = 1) -> None:
    labels = {name: ROWS[name].label for name in names or ROWS}
    first_runs.print_table("A first export", prepare, labels, layers, rounds)
    if not names and not layers:
        _print_growth()


if __name__ == "__main__":
    first_runs.run_command("python -m benchmarks.first_export", ROWS, main)
