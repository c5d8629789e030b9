"""Runs `prepare_pt2e` and `convert_pt2e` inside the export scope."""

from types import ModuleType

from lowerkit._hooks.contract import Patch
from lowerkit._hooks.lowering_steps import open_lowering_in


def install(host: ModuleType, patch: Patch) -> None:
    for name in "prepare_pt2e", "prepare_qat_pt2e", "convert_pt2e":
        open_lowering_in(patch, host, name, everywhere=True)
