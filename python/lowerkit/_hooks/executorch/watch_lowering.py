"""Shows each step of ExecuTorch's lowering, and the whole `.pte`, to the checkers."""

import functools
import json
from pathlib import Path
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock
from lowerkit._hooks.contract.entry_points import watch
from lowerkit._verify import outputs
from lowerkit._verify.exports import PROGRAM_FILE, Export


def _save_programs(manager: Any, folder: Path) -> None:
    from lowerkit._verify import programs  # it loads sympy

    (folder / PROGRAM_FILE).write_text(json.dumps(programs.describe_methods(manager)))


def _save_files(manager: Any, folder: Path) -> None:
    with (folder / "model.pte").open("wb") as file:
        manager.write_to_file(file)
    for at, (tag, data) in enumerate(sorted(manager._tensor_data.items())):
        with (folder / f"{at}-{Path(tag).stem}.ptd").open("wb") as file:
            data.write_to_file(file)


def _lower(step: str, stock: Stock, /, *a: Any, **k: Any) -> Export:
    call = outputs.returned(lambda _: stock(*a, **k), _save_programs)
    return Export("Edge program", step, a[0] if a else k.get("programs"), (), {}, call)


def _emit(stock: Stock, manager: Any, /, *a: Any, **k: Any) -> Export:
    call = outputs.returned(lambda _: stock(manager, *a, **k), _save_files)
    return Export("ExecuTorch .pte", "export", manager, (), {}, call)


def install(host: ModuleType, patch: Patch) -> None:
    for name in "to_edge", "to_edge_transform_and_lower":
        watch(patch, host, name, functools.partial(_lower, f"from {name}"), everywhere=True)
    for name in "transform", "to_backend":
        watch(patch, host.EdgeProgramManager, name, functools.partial(_lower, f"from {name}"))
    watch(patch, host.EdgeProgramManager, "to_executorch", _emit)
