"""Gives a repeated call on fake tensors its result from a table, in front of torch's cache."""

from types import ModuleType
from typing import Any

import torch
from torch._subclasses import fake_tensor

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing.fake_results import FakeResults
from lowerkit._tracing.layouts import is_overheard
from lowerkit._tracing.sizes import SizeTable, is_served

_KNOWN_CODE = (
    "FakeTensorMode._cached_dispatch_impl",
    "FakeTensorMode._cache_key",
    "FakeTensorMode._get_output_tensor_from_cache_entry",
    "FakeTensor.__new__",
    "FakeTensor.__init__",
)


class _ByMode(dict[Any, FakeResults]):
    """An export can use several fake modes."""


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        fake_tensor,
        _KNOWN_CODE,
        {
            "f0e7fe4300": "torch 2.13 and 2.14",
            "5dd6db5030": "torch 2.15",
            "8df71ac09c": "torch 2.16",
        },
    )

    def build(stock: Stock) -> Stock:
        def dispatch(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
            scope = this_thread.scope
            if (
                scope is None
                or type(func) is not torch._ops.OpOverload
                or mode.cache_crosscheck_enabled
                or not is_served()
                or is_overheard()
            ):
                return stock(mode, func, types, args, kwargs)
            tables = scope[_ByMode]
            if mode not in tables:
                tables[mode] = FakeResults(mode, scope.table(SizeTable), patch.count_step)
            return tables[mode].dispatch(stock, func, types, args, kwargs)

        return dispatch

    patch.layer(fake_tensor.FakeTensorMode, "_cached_dispatch_impl", build)
