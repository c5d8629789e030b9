"""Phrases that the commands share, and how they are printed."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(entries: Iterable[str], most: int) -> str:
    items = list(entries)
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def as_line(text: str) -> str:
    return "lowerkit: " + " ".join(text.split())


def printable(text: str) -> str:
    """Names from a model can hold terminal escapes, line breaks, or a megabyte of text."""
    if len(text) > 1000:
        text = f"{text[:600]} ... {text[-300:]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def columns(rows: Sequence[Sequence[str]], sides: str = "<") -> Iterator[str]:
    """An indented table. `sides` aligns its first columns, and the others go to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    forms = [
        f"{side}{width}" for side, width in zip(sides.ljust(len(widths), ">"), widths, strict=True)
    ]
    for row in cells:
        yield "  ".join(["", *map(format, row, forms)]).rstrip()


def say(line: str) -> None:
    """Prints on stderr, if there still is one."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(line, file=sys.stderr, flush=True)
