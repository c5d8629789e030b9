"""`lowerkit status`."""

import argparse
import importlib
import sys
import warnings
from typing import Any

import lowerkit
from lowerkit._cli import file_commands
from lowerkit._hooks import TARGETS, hooks_of
from lowerkit._wording import counted


def _import_hosts() -> dict[str, str]:
    """Returns why a hook's host cannot be imported, by the hook's name."""
    failures = {}
    with warnings.catch_warnings(action="ignore"):
        for hook in dict.fromkeys(hook for target in TARGETS for hook in hooks_of(target)):
            try:
                importlib.import_module(hook.host)
            except Exception as error:
                failures[hook.name] = f"cannot import {hook.host}: {error}"
    return failures


def _print_row(name: str, width: int, state: str, what: str, reason: str) -> None:
    row = f"{name:<{width}} {state:<9} {what}" + (reason and f" [{reason}]")
    file_commands.write(row, sys.stdout)


def _status(options: argparse.Namespace) -> int:
    from lowerkit import _C

    lowerkit.patch()
    failures = _import_hosts()
    threads = counted(lowerkit.get_num_threads(), "thread")
    heading = f"lowerkit {lowerkit.__version__}, {_C.CPU_TIER} kernels, {threads}"
    file_commands.write(heading, sys.stdout)
    statuses = lowerkit.status()
    hook_names = [f"  {name}" for each in statuses.values() for name in each.hooks]
    width = max(map(len, [*statuses, *(hook_names if options.hooks else ())]))
    for name, status in statuses.items():
        target = TARGETS[name]
        included = {hook.name for other in target.includes for hook in hooks_of(other)}
        hooks = {each: hook for each, hook in status.hooks.items() if each not in included}
        failure = next((failures[each] for each in hooks if each in failures), "")
        reason = status.reason if status.declined else failure or status.reason
        covers = target.covers + "".join(f"; includes {other}" for other in target.includes)
        _print_row(name, width, status.state, covers, reason)
        for each, hook in hooks.items() if options.hooks else ():
            reason = failures.get(each, hook.reason) if hook.state == "waiting" else hook.reason
            _print_row(f"  {each}", width, hook.state, hook.description, reason)
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("status", help="show which targets work with the installed hosts")
    parser.add_argument(
        "--hooks",
        action="store_true",
        help="list each hook too, by the name that LOWERKIT_SKIP takes",
    )
    parser.set_defaults(handle=_status)
