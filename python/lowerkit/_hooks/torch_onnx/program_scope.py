"""Runs `ONNXProgram.optimize` and `save` inside the export scope, when a script calls them."""

from types import ModuleType

from lowerkit._hooks.contract import Patch
from lowerkit._hooks.contract.entry_points import open_scope_in


def install(host: ModuleType, patch: Patch) -> None:
    for name in "optimize", "save":
        open_scope_in(patch, host.ONNXProgram, name, patch.count_step)
