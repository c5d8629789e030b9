"""Starts `lowerkit run` again in the interpreter that a program belongs to."""

import os
import shlex
import subprocess
import sys

from lowerkit._cli.programs import Program, UsageError

# The working folder is not on the path of a script, so a lowerkit that lies there does not count.
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)
try:
    import lowerkit._C
except ImportError:
    print("lowerkit is missing")
"""


def is_needed(program: Program) -> bool:
    """Whether it needs another environment, or flags that act only when Python starts."""
    if len(program.interpreter) != 1:
        return bool(program.interpreter)
    # Environments link to one executable, so it is the link's folder that tells them apart.
    theirs, ours = os.path.abspath(program.interpreter[0]), sys.executable
    is_beside = os.path.samefile(os.path.dirname(theirs), os.path.dirname(ours))
    return not (is_beside and os.path.samefile(theirs, ours))


def _require_lowerkit(program: Program) -> None:
    python = shlex.join(program.interpreter)
    try:
        probe = subprocess.run(
            [*program.interpreter, "-c", _PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise UsageError(f"cannot start {python}: {error.strerror}") from None
    if probe.returncode:
        cause = probe.stderr.strip().partition("\n")[0] or f"status {probe.returncode}"
        raise UsageError(f"cannot start {python}: {cause}")
    if "lowerkit is missing" in probe.stdout:
        raise UsageError(
            f"this command runs in {python}, which cannot import lowerkit; install lowerkit "
            f"in that environment, or use the command of this one, in {sys.prefix}"
        )


def run(program: Program, options: list[str]) -> int:
    """`options` are the words of the command line before the program."""
    _require_lowerkit(program)
    command = [*program.interpreter, "-m", "lowerkit", *options, *program.words]
    if os.name == "posix":  # elsewhere, exec does not keep the process
        os.execv(command[0], command)
    return subprocess.call(command)
