"""`lowerkit info`."""

import argparse
import json
import sys
from typing import Any

from lowerkit._cli import file_commands
from lowerkit._collector import collector_paused


def _info(options: argparse.Namespace) -> int:
    with collector_paused():
        from lowerkit.onnx._editor import overview

        facts = overview.facts_of(options.model, lists_values=options.values)
    if options.json:
        file_commands.write(json.dumps(facts, indent=2), sys.stdout)
    else:
        file_commands.show(overview.lines(facts), sys.stdout)
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "info",
        help="show what an ONNX model holds",
        description="Shows a model's inputs, outputs, operators, weights and data files. "
        "The weights are not read.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="the model to read")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--values", action="store_true", help="also list the values, at which `edit --outputs` cuts"
    )
    parser.set_defaults(handle=file_commands.handler("info", _info))
