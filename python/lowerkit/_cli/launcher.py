"""Runs a script, a module or code as `python` would, in this process."""

import builtins
import importlib.machinery
import io
import marshal
import os
import pkgutil
import runpy
import sys
import warnings
from collections.abc import Callable
from importlib.util import MAGIC_NUMBER
from types import CodeType, ModuleType, TracebackType

from lowerkit._cli.programs import Program, why_not_python

_PYC_HEADER_BYTES = 16


def _become_main(argv: list[str], search_first: str) -> ModuleType:
    """Sets up a new `__main__`, `sys.argv` and `sys.path` as Python does for a script.

    runpy.run_path would undo that on return, but threads, pickles and exit handlers need it.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path[0] = search_first
    return main


def _report_uncaught(run: Callable[[], object]) -> int:
    """Shows an error as Python would, without the frames that lead up to the script."""
    try:
        run()
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        if isinstance(error, KeyboardInterrupt):
            # Only Python itself can run the exit handlers and then die of SIGINT, as shells expect.
            _show_from(frames, error)
            raise
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _show_from(frames: TracebackType | None, uncaught: BaseException) -> None:
    """When this error reaches the top, its traceback will begin at these frames."""
    show = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, whole: TracebackType | None
    ) -> None:
        sys.excepthook = show
        shown = frames if error is uncaught else whole
        show(kind, error.with_traceback(shown), shown)

    sys.excepthook = excepthook


def _run_as_main(name: str, *, set_argv: bool) -> int:
    # This is the function behind `python -m`.
    return _report_uncaught(lambda: runpy._run_module_as_main(name, set_argv))  # type: ignore[attr-defined]


def run_module(name: str, args: list[str]) -> int:
    _become_main(["-m", *args], os.getcwd())
    return _run_as_main(name, set_argv=True)


def _run_code(code: str, args: list[str]) -> int:
    main = _become_main(["-c", *args], "")
    vars(main).update(__loader__=importlib.machinery.BuiltinImporter)
    return _run_source(code, "<string>", main)


def _run_stdin(name: str, args: list[str]) -> int:
    main = _become_main([name, *args], "")
    loader = importlib.machinery.BuiltinImporter
    vars(main).update(__file__="<stdin>", __cached__=None, __loader__=loader)
    return _run_source(sys.stdin.buffer.read() if sys.stdin else b"", "<stdin>", main)


def _compiled(source: str | bytes, filename: str) -> CodeType:
    if isinstance(source, bytes) and source.startswith(MAGIC_NUMBER):
        code: CodeType = marshal.loads(source[_PYC_HEADER_BYTES:])
        return code
    return compile(source, filename, "exec", dont_inherit=True)


def _run_source(source: str | bytes, filename: str, main: ModuleType) -> int:
    return _report_uncaught(lambda: exec(_compiled(source, filename), vars(main)))


def _is_python(content: bytes, path: str) -> bool:
    if path.endswith((".py", ".pyc")):  # its own errors say more than ours would
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            _compiled(content, path)
    except (SyntaxError, ValueError, EOFError):
        return False
    return True


def run_script(script: str, args: list[str]) -> int:
    path = os.path.join(os.getcwd(), script)
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file with a __main__.py
        _become_main([script, *args], path)
        if sys.flags.safe_path:
            sys.path.insert(0, path)
        return _run_as_main("__main__", set_argv=False)
    try:
        with io.open_code(path) as file:
            content = file.read()
    except OSError as error:
        print(f"lowerkit: can't open file {path!r}: {error.strerror}", file=sys.stderr)
        return 2
    # Python runs a file whatever its first line says, so that alone refuses nothing.
    if (reason := why_not_python(script, content)) and not _is_python(content, path):
        print(f"lowerkit: {reason}", file=sys.stderr)
        return 2
    main = _become_main([script, *args], os.path.dirname(os.path.realpath(path)))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    return _run_source(content, path, main)


def run(program: Program) -> int:
    runners = {"script": run_script, "-m": run_module, "-c": _run_code, "-": _run_stdin}
    return runners[program.kind](program.name, program.arguments)
