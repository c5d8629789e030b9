"""Runs `run_decompositions` inside the export scope."""

from types import ModuleType

from lowerkit._hooks.contract import Patch
from lowerkit._hooks.contract.entry_points import open_scope_in


def install(host: ModuleType, patch: Patch) -> None:
    open_scope_in(patch, host.ExportedProgram, "run_decompositions", patch.count_call)
