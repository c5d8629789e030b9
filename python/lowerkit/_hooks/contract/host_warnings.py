"""Keeps a host's warnings pointing at the line that they point at without lowerkit.

`stacklevel` counts frames, and a hook puts frames of its own between the host and its caller. The
warning would name a file of ours, and a filter on the caller's module would miss it.
"""

import sys
import warnings
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract.chain import attribute
from lowerkit._hooks.contract.patch import Patch


def warn(
    message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any
) -> None:
    """`warnings.warn`, with a `stacklevel` that does not count the frames of hooks."""
    frame, level = sys._getframe(), 1
    while stacklevel > 0 and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
        stacklevel -= not frame.f_globals.get("__name__", "").startswith("lowerkit._hooks.")
    warnings.warn(message, category, level + stacklevel, *args, **kwargs)


class _Warnings:
    """Stands in for the `warnings` module in a host's globals."""

    warn = staticmethod(warn)

    def __getattr__(self, name: str) -> Any:
        return getattr(warnings, name)


def keep_places(patch: Patch, host: ModuleType) -> None:
    """For a hook that wraps a function of the host which warns with a `stacklevel` above 1."""
    if hasattr(host, "warnings"):
        patch.put(attribute(host, "warnings"), _Warnings())
