"""Times the Arm backend's passes, which it runs in a way of its own, for `--timings`."""

from types import ModuleType

from lowerkit._hooks.contract import Patch
from lowerkit._hooks.lowering_steps import time_passes_of


def install(host: ModuleType, patch: Patch) -> None:
    time_passes_of(patch, host.ArmPass)
