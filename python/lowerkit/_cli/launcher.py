"""Runs a script or a module as `python` would, in this process."""

import builtins
import importlib.machinery
import io
import marshal
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.util import MAGIC_NUMBER
from types import ModuleType, TracebackType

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
    main = _become_main([script, *args], os.path.dirname(os.path.realpath(path)))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)

    def run() -> None:
        if content.startswith(MAGIC_NUMBER):
            code = marshal.loads(content[_PYC_HEADER_BYTES:])
        else:
            code = compile(content, path, "exec", dont_inherit=True)
        exec(code, vars(main))

    return _report_uncaught(run)
