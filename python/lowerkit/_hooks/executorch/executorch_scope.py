"""Runs ExecuTorch's lowering steps inside the export scope."""

from types import ModuleType

from lowerkit._hooks.contract import Patch
from lowerkit._hooks.contract.entry_points import open_scope_in


def install(host: ModuleType, patch: Patch) -> None:
    for name in "to_edge", "to_edge_transform_and_lower":
        open_scope_in(patch, host, name, patch.count_step, everywhere=True)
    for name in "transform", "to_backend", "to_executorch":
        open_scope_in(patch, host.EdgeProgramManager, name, patch.count_step)
