"""`optimum-cli export onnx` as a whole process. `make bench-clients` runs this."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import commands, harness, processes

JOBS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
    "distilgpt2": ("distilbert/distilgpt2", "text-generation-with-past"),
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}
OFFLINE = os.environ.get("HF_HUB_OFFLINE", "0")
COMMAND = Path(sys.executable).with_name("optimum-cli")
# What optimum needs besides exporting: its imports, the model, and a session on its largest file.
FLOOR = """
import optimum.exporters.onnx.__main__, optimum.exporters.onnx.model_configs
import sys, onnxruntime, transformers
model = transformers.AutoModel.from_pretrained(sys.argv[1])
for weight in model.parameters():
    weight.detach().sum()
onnxruntime.InferenceSession(sys.argv[2])
"""


def export(name: str, folder: object) -> list[object]:
    model, task = JOBS[name]
    return [
        COMMAND,
        "export",
        "onnx",
        "-m",
        model,
        "--task",
        task,
        "--framework",
        "pt",
        "--library-name",
        "transformers",
        folder,
    ]


def row(name: str, rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_HUB_OFFLINE"] = OFFLINE
        processes.python("-m", "lowerkit", "run", *export(name, folder))  # downloads the model
        os.environ["HF_HUB_OFFLINE"] = "1"  # the hub's answers are not to be timed
        largest = max(Path(folder).glob("*.onnx"), key=os.path.getsize)
        floor = commands.alone(["-c", FLOOR, JOBS[name][0], largest], rounds=1)
    return [name, *commands.comparison(lambda folder: export(name, folder), rounds), *floor]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clients")
    parser.add_argument("names", nargs="*", help=f"of {', '.join(JOBS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(JOBS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    os.environ["PYTHONHASHSEED"] = "0"  # optimum names merged weights in the order of a set
    commands.use_compiled_modules()
    print(harness.describe_machine())
    header = ["Model", *harness.COMPARISON, "Floor s", "Floor peak MB"]
    rows = (row(name, options.rounds) for name in options.names or JOBS)
    harness.print_table("optimum-cli export onnx, whole processes", header, rows)
