"""What the commands that work on files share: how they print, and how they fail."""

import argparse
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from lowerkit._wording import printable

WRONG = 3  # the exit status for a model that fails a check


def write(text: str, stream: Any) -> None:
    """A reader that has seen enough, such as `head`, is no error."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:  # or Python would fail to flush it at exit
            os.dup2(nowhere.fileno(), stream.fileno())


def show(lines: Iterable[str], stream: Any) -> None:
    write("\n".join(map(printable, lines)), stream)


def handler(
    command: str, work: Callable[[argparse.Namespace], int]
) -> Callable[[argparse.Namespace], int]:
    """Bad input ends the work with one line, and no traceback."""

    def handle(options: argparse.Namespace) -> int:
        status = 1
        try:
            return work(options)
        except KeyboardInterrupt:
            message, status = "interrupted", 130
        except MemoryError:
            message = "out of memory"
        except OSError as error:
            message = f"{error.filename!r}: {error.strerror}" if error.filename else str(error)
        except (ModuleNotFoundError, ValueError, LookupError) as error:
            message = str(error)
        show([f"lowerkit {command}: {message}"], sys.stderr)
        return status

    return handle
