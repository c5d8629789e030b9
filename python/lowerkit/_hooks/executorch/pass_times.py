"""Times each pass over a graph, for `lowerkit run --timings`."""

from types import ModuleType

from torch.fx.passes.infra.pass_base import PassBase

from lowerkit._hooks.contract import Patch
from lowerkit._hooks.lowering_steps import time_passes_of


def install(host: ModuleType, patch: Patch) -> None:
    time_passes_of(patch, PassBase)
    time_passes_of(patch, host.ExportedProgramPassBase)
