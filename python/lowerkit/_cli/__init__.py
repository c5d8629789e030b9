"""The `lowerkit` command. Each of its commands has a file, which adds its own parser."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import lowerkit
from lowerkit._cli import compare, edit, info, run, status
from lowerkit._cli.run import summary

__all__ = ["main", "summary"]


class _Command(argparse.ArgumentParser):
    """Refuses an unknown word itself, so that the error comes with this command's usage."""

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        options, unknown = super().parse_known_args(*args, **kwargs)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return options, unknown


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lowerkit", description="Makes PyTorch's exporters fast, lean and right."
    )
    parser.add_argument("--version", action="version", version=f"lowerkit {lowerkit.__version__}")
    commands = parser.add_subparsers(
        title="commands", required=True, metavar="COMMAND", parser_class=_Command
    )
    for command in run, status, edit, info, compare:
        command.add_parser(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words, rest = run.split(list(sys.argv[1:] if argv is None else argv))
    options = _parser().parse_args(words)
    options.own_words, options.program_words = words, rest
    return int(options.handle(options))
