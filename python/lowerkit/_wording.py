"""Phrases that the commands share, and how they are printed."""

import contextlib
import sys


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_line(text: str) -> str:
    return "lowerkit: " + " ".join(text.split())


def say(line: str) -> None:
    """Prints on stderr, if there still is one."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(line, file=sys.stderr, flush=True)
