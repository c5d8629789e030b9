"""Does not search each node's tensor for sizes that depend on data, when there are none."""

from types import ModuleType
from typing import Any

import torch
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import symbolic_shapes

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing.layouts import is_overheard

_SEARCH = "_free_unbacked_symbols_with_path"


def _are_reads_counted() -> bool:
    """The mode that is on for the whole of a capture only passes the reads of a tensor on."""
    modes = torch.overrides._get_current_function_mode_stack() if is_overheard() else ()
    return any(type(mode) is not _NonStrictTorchFunctionHandler for mode in modes)


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        symbolic_shapes, [_SEARCH], {"e1621e2264": "torch 2.13", "f42a838845": "torch 2.14 to 2.16"}
    )

    def build(stock: Stock) -> Stock:
        def search(value: Any, *args: Any, **kwargs: Any) -> Any:
            is_futile = type(value) is FakeTensor and not kwargs.get("pending", True)
            if is_futile and this_thread.scope is not None and not _are_reads_counted():
                patch.count_step()
                return {}
            return stock(value, *args, **kwargs)

        return search

    patch.layer(symbolic_shapes, _SEARCH, build)
