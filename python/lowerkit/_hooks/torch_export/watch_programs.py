"""Shows each program of `torch.export.export` and `run_decompositions` to the checkers."""

import json
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock
from lowerkit._hooks.contract.entry_points import watch
from lowerkit._verify import outputs
from lowerkit._verify.exports import PROGRAM_FILE, Export


def _save(program: Any, folder: Path) -> None:
    from lowerkit._verify import programs  # it loads sympy, which torch's own import does not

    (folder / PROGRAM_FILE).write_text(json.dumps(programs.describe(program)))


def _call(export: Callable[[], Any]) -> outputs.Call:
    return outputs.returned(lambda _: export(), _save)


def _export(stock: Stock, /, *a: Any, **k: Any) -> Export:
    given = k | dict(zip(("mod", "args", "kwargs"), a, strict=False))
    inputs = given.get("mod"), given.get("args"), given.get("kwargs") or {}
    return Export("program", "export", *inputs, _call(lambda: stock(*a, **k)))


def _decompose(stock: Stock, program: Any, /, *a: Any, **k: Any) -> Export:
    args, kwargs = program.example_inputs or ((), {})
    call = _call(lambda: stock(program, *a, **k))
    return Export("program", "decomposition", program, args, kwargs, call)


def install(host: ModuleType, patch: Patch) -> None:
    watch(patch, host, "export", _export)
    watch(patch, host.ExportedProgram, "run_decompositions", _decompose)
