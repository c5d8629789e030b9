"""The `lowerkit` command."""

import argparse
import atexit
import importlib
import os
import warnings
from collections.abc import Callable, Sequence

import lowerkit
from lowerkit._cli import edit, launcher
from lowerkit._hooks import TARGETS
from lowerkit._wording import as_line, counted, say


def summary() -> str:
    """One line on what was accelerated and what fell back."""
    served, left = [], []
    for name, status in lowerkit.status().items():
        if status.calls:
            caveat = f", untested with {status.untested}" if status.untested else ""
            served.append(f"{name} ({counted(status.calls, 'call')}{caveat})")
        for reason, count in status.fallback_reasons.items():
            left.append(f"{name} ({counted(count, 'call')}: {reason})")
        if status.declined:
            left.append(f"{name} ({status.declined})")
    line = (
        f"accelerated {', '.join(served) or 'nothing'}; fell back on {', '.join(left) or 'nothing'}"
    )
    return as_line(line)


def _print_last(process: int, line: Callable[[], str]) -> None:
    if os.getpid() == process:  # a forked child inherits exit handlers
        say(line())


def _run(options: argparse.Namespace) -> int:
    words = options.words[options.words[:1] == ["--"] :]
    if options.module is not None:
        words = options.module + words
    if not words:
        options.parser.error("give a script, or -m and a module")
    if options.verify and not hasattr(os, "fork"):
        options.parser.error("--verify runs stock in a forked process, and this system has no fork")
    if options.no_progress:
        lowerkit.set_progress(False)
    lowerkit.patch(*options.only)
    # The first handler registered is the last to run.
    atexit.register(_print_last, os.getpid(), summary)
    if options.verify:
        from lowerkit._hooks import verify
        from lowerkit._verify import against_stock

        verify.install()
        atexit.register(_print_last, os.getpid(), against_stock.summary)
    run = launcher.run_script if options.module is None else launcher.run_module
    return run(words[0], words[1:])


def _status(_: argparse.Namespace) -> int:
    from lowerkit import _C

    lowerkit.patch()
    missing: dict[str, str] = {}
    with warnings.catch_warnings(action="ignore"):
        for name, hooks in TARGETS.items():
            for hook in hooks:
                try:
                    importlib.import_module(hook.host)
                except Exception as error:
                    missing.setdefault(name, f"cannot import {hook.host}: {error}")
    threads = counted(lowerkit.get_num_threads(), "thread")
    print(f"lowerkit {lowerkit.__version__}, {_C.CPU_TIER} kernels, {threads}")
    for name, status in lowerkit.status().items():
        reason = status.reason if status.declined else missing.get(name, status.reason)
        print(f"{name:<12} {status.state:<9} {reason}".rstrip())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lowerkit", description="Makes PyTorch's exporters fast, lean and right."
    )
    parser.add_argument("--version", action="version", version=f"lowerkit {lowerkit.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="run a script with lowerkit patched in",
        usage="lowerkit run [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
        allow_abbrev=False,
    )
    run.add_argument(
        "--only",
        action="append",
        default=[],
        choices=list(TARGETS),
        help="patch only this target; may be repeated",
    )
    run.add_argument(
        "--verify",
        action="store_true",
        help="have stock repeat each export, and report whether the bytes agree",
    )
    run.add_argument("--no-progress", action="store_true", help="show no progress bars")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    run.set_defaults(handle=_run, parser=run)

    status = commands.add_parser("status", help="show which targets work with the installed hosts")
    status.set_defaults(handle=_status)

    edit.add_parser(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    return int(options.handle(options))
