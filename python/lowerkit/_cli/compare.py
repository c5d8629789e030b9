"""`lowerkit compare`."""

import argparse
import sys
from typing import Any

from lowerkit._cli import file_commands

_STATUSES = {"right": 0, "wrong": file_commands.WRONG, "not checked": 1}


def _compare(options: argparse.Namespace) -> int:
    from lowerkit._check import two_files

    paths = options.first, options.second
    report = two_files.compare(paths, options.inputs, options.rtol, options.atol)
    file_commands.show(report._lines(most_outputs=None), sys.stdout)
    return _STATUSES[report.verdict]


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="run two ONNX models, and say how far their results are apart",
        description="Runs both models in onnxruntime. The exit status is 0 if they agree, 3 if "
        "they differ, and 1 if they could not be compared.",
        allow_abbrev=False,
    )
    parser.add_argument("first", metavar="A.onnx", help="the model that is taken to be right")
    parser.add_argument("second", metavar="B.onnx", help="the model to check")
    parser.add_argument(
        "--inputs", metavar="FILE.npz", help="an array for each input, by name; else seeded ones"
    )
    parser.add_argument("--rtol", type=float, help="the share of a value by which it may be off")
    parser.add_argument("--atol", type=float, help="the error that is allowed on top of that")
    parser.set_defaults(handle=file_commands.handler("compare", _compare))
