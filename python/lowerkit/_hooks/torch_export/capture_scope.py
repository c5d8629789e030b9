"""Runs `torch.export.export` inside the export scope."""

from types import ModuleType

from lowerkit._hooks.contract import Patch, require_parameters
from lowerkit._hooks.contract.entry_points import open_scope_in


def install(host: ModuleType, patch: Patch) -> None:
    # The public function looks this one up at each call, so earlier imports of it are served too.
    require_parameters(host._export, "mod", "args", "kwargs")
    open_scope_in(patch, host, "_export", patch.count_call)
