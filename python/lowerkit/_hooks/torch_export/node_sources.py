"""Lets nodes share the records of where they came from, which torch copies for each node."""

from types import ModuleType
from typing import Any

from torch.fx import traceback as fx_traceback

from lowerkit._hooks.contract import Patch, attribute, require_fingerprint, this_thread


def install(_: ModuleType, patch: Patch) -> None:
    # Sharing is right because no method changes a record, but to cache its text.
    require_fingerprint(
        fx_traceback,
        ["NodeSource"],
        {"90e1409b1b": "torch 2.13 and 2.14", "ff08a2dae8": "torch 2.15 and 2.16"},
    )

    def copier(source: Any) -> Any:
        if this_thread.scope is None:
            return None  # which `deepcopy` takes for no such method
        patch.count_step()
        return lambda memo: source

    patch.put(attribute(fx_traceback.NodeSource, "__deepcopy__"), property(copier))
