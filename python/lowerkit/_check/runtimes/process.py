"""Calls the methods of a runtime's `Session` in a child process."""

import contextlib
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from typing import IO, Any, Self

from lowerkit import _extras
from lowerkit._check.outcomes import SubjectError, UncheckableError, in_brief

# A new interpreter, since a forked one would lack the threads that torch's libraries wait for.
_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as x"
_EXTRAS = {"onnxruntime": "check", "executorch": "executorch", "tosa_reference_model": "arm"}
_LOG_BYTES = 2000


def _send(file: IO[bytes], message: object) -> None:
    pickle.dump(message, file, pickle.HIGHEST_PROTOCOL)
    file.flush()


def last_words(log: int = 2) -> str:
    """The last lines in the child's log, which is its standard error."""
    os.lseek(log, max(os.lseek(log, 0, os.SEEK_END) - _LOG_BYTES, 0), os.SEEK_SET)
    lines = os.read(log, _LOG_BYTES).decode(errors="replace").strip().splitlines()
    return " ".join(" ".join(lines[-3:]).split())[-400:]


def clear_log() -> None:
    os.ftruncate(2, os.lseek(2, 0, os.SEEK_SET))


def _as_outcome(error: Exception) -> Exception:
    if isinstance(error, SubjectError | UncheckableError):
        return error
    missing = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if extra := _EXTRAS.get(missing):
        return UncheckableError(_extras.advice(extra, missing))
    return UncheckableError(f"the runtime fails with {in_brief(error)}")


def serve() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    module, arguments = pickle.load(requests)
    session: Any = None
    try:
        session = importlib.import_module(f"{__package__}.{module}").Session(*arguments)
    except Exception as error:
        session = _as_outcome(error)
    with contextlib.suppress(EOFError):
        while True:
            name, values = pickle.load(requests)
            try:
                reply = (
                    session if isinstance(session, Exception) else getattr(session, name)(*values)
                )
            except Exception as error:
                reply = _as_outcome(error)
            _send(replies, reply)


class Runtime:
    """The child loads its model at once, while the caller goes on. After a crash it starts anew."""

    def __init__(self, module: str, path: str, *options: Any) -> None:
        self._opening = module, (os.path.abspath(path), *options)
        self._child: Any = None

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command, pipe = [sys.executable, "-P", "-c", f"{_START}; x.serve()"], subprocess.PIPE
        try:
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        except OSError as error:
            self._log.close()
            raise UncheckableError(f"cannot start a process for the runtime: {error}") from None
        with contextlib.suppress(OSError):  # it has died, which the first call will report
            _send(self._child.stdin, sys.path)
            _send(self._child.stdin, self._opening)

    def call(self, name: str, *values: Any) -> Any:
        if self._child is None:
            self._start()
        try:
            _send(self._child.stdin, (name, values))
            reply = pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(5)
            code = self._child.returncode or 0
            end = f"signal {-code}" if code < 0 else f"status {code}"
            reply = UncheckableError(
                f"the runtime crashed with {end}. {last_words(self._log.fileno())}".strip()
            )
            self.stop()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def stop(self) -> None:
        if (child := self._child) is not None:
            self._child = None
            child.kill()
            child.wait()
            for file in child.stdin, child.stdout, self._log:
                with contextlib.suppress(OSError):
                    file.close()

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
