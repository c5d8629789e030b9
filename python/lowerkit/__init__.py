"""Makes PyTorch's exporters fast, lean and right.

Importing this package loads no host, and not even NumPy: a script that `lowerkit run` starts may
still set the variables that those libraries read on import.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lowerkit import _moved
from lowerkit.errors import CheckError, MapError, ModelTooLargeError, UnreadableTensorError
from lowerkit.settings import get_num_threads, set_num_threads, set_progress

__version__ = "0.2.0"
__path__.append(_moved.PATH_ENTRY)

__all__ = [
    "CheckError",
    "CheckReport",
    "HookStatus",
    "MapError",
    "ModelTooLargeError",
    "TargetStatus",
    "UnreadableTensorError",
    "check",
    "get_num_threads",
    "pack",
    "patch",
    "patched",
    "set_num_threads",
    "set_progress",
    "status",
    "to_numpy",
    "unpatch",
]

# These are imported when they are first used.
_HOMES = {
    name: f"lowerkit.{module}"
    for module, names in {
        "_check.against_eager": ["check"],
        "_check.report": ["CheckReport"],
        "_patching.state": ["HookStatus", "TargetStatus"],
        "_patching.switches": ["patch", "patched", "status", "unpatch"],
        "_weights.tensor": ["pack", "to_numpy"],
    }.items()
    for name in names
}

if TYPE_CHECKING:
    from lowerkit._check.against_eager import check
    from lowerkit._check.report import CheckReport
    from lowerkit._patching.state import HookStatus, TargetStatus
    from lowerkit._patching.switches import patch, patched, status, unpatch
    from lowerkit._weights.tensor import pack, to_numpy
else:

    def __getattr__(name: str) -> Any:
        if moved := _moved.new_path(f"lowerkit.{name}"):
            return importlib.import_module(moved)
        if name not in _HOMES:
            raise AttributeError(f"module 'lowerkit' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
