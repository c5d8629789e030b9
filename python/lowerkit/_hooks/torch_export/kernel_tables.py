"""Registers the thousands of passing kernels of each `run_decompositions` without ceremony."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import _ops

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread

_Key = torch._C.DispatchKey


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(_ops, ["OperatorBase.py_impl"], {"d4f1eac950": "torch 2.13 to 2.16"})

    def build(stock: Stock) -> Stock:
        def register(op: Any, key: Any, kernel: Any) -> Any:
            if key in op.py_kernels:
                return stock(op, key)(kernel)  # which refuses
            op.py_kernels[key] = kernel
            op._dispatch_cache.clear()
            patch.count_step()
            return kernel

        # Stock spends nearly all of its time on the annotations of its inner function.
        def py_impl(self: Any, k: Any) -> Any:
            if this_thread.scope is None or type(k) is not _Key or k == python_key:
                return stock(self, k)
            return functools.partial(register, self, k)

        return py_impl

    python_key = _Key.Python
    patch.layer(_ops.OperatorBase, "py_impl", build)
