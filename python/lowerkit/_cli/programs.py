"""Works out which Python code a command line means, and which interpreter it belongs to."""

import contextlib
import os
import re
import shlex
import shutil
import sys
from typing import Literal, NamedTuple

_INTERPRETER = re.compile(r"python[\d.]*[dtw]?(\.exe)?", re.IGNORECASE)
# Python's flags, which may share a word. The last one may take a value.
_FLAGS = re.compile(r"-(?P<plain>[^cmWX-]*)(?:(?P<last>[cmWX])(?P<value>.*))?", re.DOTALL)
_LONG_FLAG_WITH_A_VALUE = "--check-hash-based-pycs"
# Installers start a script through the shell if its interpreter's path is long or has a space.
_THROUGH_SHELL = re.compile(r"""#!/bin/sh\n'''exec' (?P<beside>"\$\(dirname.*"/)?(.+) "\$0" """)
_HEAD_BYTES = 8192
_ADVICE = "lowerkit works inside a Python process, so put `lowerkit run` before the Python command"


class UsageError(Exception):
    """The command line names nothing that can run with lowerkit."""


class Program(NamedTuple):
    kind: Literal["script", "-m", "-c", "-"]
    name: str  # the script's path, the module's name or the code
    arguments: list[str]
    interpreter: tuple[str, ...] = ()  # with its flags; empty for the one that is running

    @property
    def words(self) -> list[str]:
        start = {"script": ["--", self.name], "-": ["-"]}.get(self.kind, [self.kind, self.name])
        return [*start, *self.arguments]


def _as_python_reads(words: list[str]) -> tuple[list[str], Program]:
    """Parts Python's own flags from the program that follows them."""
    flags, rest = [], list(words)

    def value_of(flag: str) -> str:
        if not rest:
            raise UsageError(f"{flag} needs a value")
        return rest.pop(0)

    while rest and rest[0].startswith("-") and rest[0] != "-":
        if (word := rest.pop(0)) == "--":
            break
        if not (parts := _FLAGS.fullmatch(word)):
            flags += [word, value_of(word)] if word == _LONG_FLAG_WITH_A_VALUE else [word]
            continue
        if "x" in parts["plain"]:
            raise UsageError("Python's -x cannot be used with lowerkit")
        flags += [f"-{parts['plain']}"] if parts["plain"] else []
        if parts["last"]:
            flag = f"-{parts['last']}"
            value = parts["value"] or value_of(flag)
            if flag in ("-m", "-c"):
                return flags, Program("-m" if flag == "-m" else "-c", value, rest)
            flags += flag, value
    if not rest:
        raise UsageError("give a script, a command, -m and a module, -c and code, or - for stdin")
    return flags, Program("-" if rest[0] == "-" else "script", rest[0], rest[1:])


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {path!r}: {error.strerror}") from None


def _first_line_command(path: str, head: bytes) -> list[str]:
    """The command that the file's `#!` line starts, without `env`. Empty if it has none."""
    text = os.fsdecode(head) if head.startswith(b"#!") and os.name == "posix" else ""
    if through := _THROUGH_SHELL.match(text):
        folder = os.path.dirname(os.path.realpath(path)) if through["beside"] else ""
        with contextlib.suppress(ValueError):  # then it is some other shell script
            first, *flags = shlex.split(through[2])
            return [os.path.join(folder, first), *flags]
    words = text.partition("\n")[0][2:].split()
    if words and os.path.basename(words[0]) == "env":
        return words[2:] if words[1:2] == ["-S"] else words[1:]
    return words


def _is_interpreter(path: str) -> bool:
    return bool(_INTERPRETER.fullmatch(os.path.basename(path)))


def why_not_python(path: str, head: bytes) -> str | None:
    """An error's text, if the start of the file shows that it is another kind of program."""
    command = _first_line_command(path, head[:_HEAD_BYTES])
    if command and not _is_interpreter(command[0]):
        return f"{path!r} is a script for {command[0]}, and not for Python; {_ADVICE} in it"
    if not command and b"\0" in head[:_HEAD_BYTES]:
        return f"{path!r} is a binary file, and not a Python script; {_ADVICE}"
    return None


def _on_path(name: str) -> str | None:
    """Looks on the path, and then in this environment, which may not be activated."""
    import sysconfig

    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


def _is_script(path: str) -> bool:
    """Whether Python would find something to run here. A mere folder hides no command."""
    if os.path.isdir(path):
        return any(os.path.exists(os.path.join(path, f"__main__.py{c}")) for c in ("", "c"))
    is_program = _is_interpreter(path) and os.access(path, os.X_OK)
    return os.path.exists(path) and not is_program


def _console_script(path: str, arguments: list[str]) -> Program:
    import zipfile

    head = _head(path)
    command = _first_line_command(path, head)
    # On Windows, a console script is an executable that ends in a zip file of its code.
    if (command or not zipfile.is_zipfile(path)) and (reason := why_not_python(path, head)):
        raise UsageError(reason)
    if command:
        if not (interpreter := _on_path(command[0])):
            raise UsageError(f"{path!r} needs {command[0]}, which is missing")
        command[0] = interpreter
    return Program("script", path, arguments, tuple(command))


def find(words: list[str]) -> Program:
    """What follows the options of `lowerkit run`. A file wins over a command of its name."""
    _, program = _as_python_reads(words)
    if program.kind != "script" or _is_script(program.name):
        return program
    if not (path := _on_path(program.name)):
        if os.path.dirname(program.name) or os.path.exists(program.name) or "." in program.name:
            return program  # it fails as it does under Python
        raise UsageError(f"{program.name!r} is neither a file nor a command on the path")
    if not _is_interpreter(path):
        return _console_script(path, program.arguments)
    is_piped = not program.arguments and sys.stdin is not None and not sys.stdin.isatty()
    flags, program = _as_python_reads(["-"] if is_piped else program.arguments)
    return program._replace(interpreter=(path, *flags))
