"""`lowerkit run`."""

import argparse
import atexit
import collections
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import lowerkit
from lowerkit._cli import advice, file_commands, handover, launcher, programs
from lowerkit._hooks import TARGETS, WATCHING
from lowerkit._patching import switches
from lowerkit._wording import as_line, counted, say

_FLAGS_WITH_A_VALUE = ("--only", "--also")


def _why_idle(statuses: dict[str, lowerkit.TargetStatus]) -> str:
    if not any(host in sys.modules for host in ("torch", "onnx", "onnxruntime")):
        return "this process imported none of torch, onnx and onnxruntime"
    causes = ["this process finished no export that lowerkit serves"]
    usual = (name for name in statuses if not TARGETS[name].needs_naming)
    if off := [name for name in usual if statuses[name].state == "off"]:
        causes.append(f"{', '.join(off)} {'was' if len(off) == 1 else 'were'} off")
    hooks = [hook for status in statuses.values() for hook in status.hooks.values()]
    if any(hook.reason == switches.SKIPPED for hook in hooks):
        causes.append("LOWERKIT_SKIP is set")
    return ", and ".join(causes)


def _fixes() -> collections.Counter[str]:
    """How often each fix has changed a model, in all targets."""
    each_targets = (collections.Counter(status.fixes) for status in lowerkit.status().values())
    return sum(each_targets, collections.Counter())


def summary() -> str:
    """One line on what was accelerated, what was mended and what fell back."""
    served, left, statuses = [], [], lowerkit.status()
    for name, status in statuses.items():
        if calls := status.calls - sum(status.fixes.values()):
            caveat = f", untested with {status.untested}" if status.untested else ""
            served.append(f"{name} ({counted(calls, 'call')}{caveat})")
        for reason, count in status.fallback_reasons.items():
            left.append(f"{name} ({counted(count, 'call')}: {reason})")
        if status.declined:
            left.append(f"{name} ({status.declined})")
    accelerated = ", ".join(served) or f"nothing ({_why_idle(statuses)})"
    fixes = ", ".join(f"{name} ({count})" for name, count in _fixes().items())
    mended = fixes and f"; mended {fixes}"
    return as_line(
        f"accelerated {accelerated}{mended}; fell back on {', '.join(left) or 'nothing'}"
    )


def _say_at_exit(line: Callable[[], str]) -> None:
    """Prints a line when this process exits. The first that is registered is printed last."""
    process = os.getpid()  # a forked child inherits exit handlers

    def at_exit() -> None:
        if os.getpid() == process and (text := line()):
            say(text)

    atexit.register(at_exit)


def _start_verifying() -> None:
    from lowerkit._verify import exports
    from lowerkit._verify.against_stock import StockChecker

    checker = StockChecker(become_stock=lowerkit.unpatch, fixes=_fixes)
    exports.checkers.append(checker.check)
    switches.hold([WATCHING])
    _say_at_exit(checker.summary)


def _run_checking(launch: Callable[[], int]) -> int:
    from lowerkit._check.script import EagerChecker
    from lowerkit._verify import exports

    checker, process = EagerChecker(), os.getpid()
    # First, so that it is left last: `--verify` must compare what the export alone has done.
    exports.checkers.insert(0, checker.check)
    switches.hold([WATCHING])
    _say_at_exit(checker.summary)
    try:
        status = launch()
    except SystemExit as end:
        if end.code is not None and (not isinstance(end.code, int) or end.code):
            raise
        status = 0
    if status or os.getpid() != process:
        return status
    threading._shutdown()  # type: ignore[attr-defined]  # waits for the script's threads, as Python would
    return file_commands.WRONG if checker.verdicts["wrong"] else 0


def _start_timing() -> None:
    from lowerkit._cli import timings
    from lowerkit._hooks.contract import phases

    finished: list[phases.Timing] = []
    phases.listeners.append(finished.append)
    _say_at_exit(lambda: timings.report(finished))


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Cuts a command line before the program that `lowerkit run` starts.

    argparse must not see the program's words, since it drops a `--` and reads flags.
    """
    if words[:1] != ["run"]:
        return words, []
    for start, (before, word) in enumerate(itertools.pairwise(words), 1):
        is_name = not word.startswith("-") and before not in _FLAGS_WITH_A_VALUE
        if is_name or word in ("-", "--") or word.startswith(("-m", "-c")):
            return words[:start], words[start:]
    return words, []


def _run(options: argparse.Namespace) -> int:
    try:
        program = programs.find(options.program_words)
        if handover.is_needed(program):
            return handover.run(program, options.own_words)
    except programs.UsageError as error:
        options.parser.error(str(error))
    if options.verify and not hasattr(os, "fork"):
        options.parser.error("--verify runs stock in a forked process, and this system has no fork")
    if options.no_progress:
        lowerkit.set_progress(False)
    lowerkit.patch(*options.only)
    for target in options.also:
        lowerkit.patch(target)
    _say_at_exit(summary)
    if not options.check:  # a check gives the same advice
        _say_at_exit(advice.start_watching())
    if options.verify:
        _start_verifying()
    if options.timings:
        _start_timing()
    launch = functools.partial(launcher.run, program)
    return _run_checking(launch) if options.check else launch()


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script or a Python command with lowerkit patched in",
        usage="lowerkit run [OPTIONS] (SCRIPT | COMMAND | -m MODULE | -c CODE | -) [ARGS]",
        description="COMMAND is python itself, or a Python program on the path such as "
        "optimum-cli. With -, the code comes from stdin.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        choices=list(TARGETS),
        help="patch only this target; may be repeated",
    )
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        choices=[name for name, target in TARGETS.items() if target.needs_naming],
        help="also patch this target, which is otherwise off",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="run each export beside its model, at other sizes too; exit with 3 if one is wrong",
    )
    parser.add_argument(
        "--verify",
        action="store_true",
        help="have stock repeat each export, and report whether the results agree",
    )
    parser.add_argument(
        "--timings",
        action="store_true",
        help="end with each export's seconds by phase, and the calls that each hook served",
    )
    parser.add_argument("--no-progress", action="store_true", help="show no progress")
    parser.set_defaults(handle=_run, parser=parser)
