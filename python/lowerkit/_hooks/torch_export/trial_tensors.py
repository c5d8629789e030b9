"""Makes one trial tensor of each kind for torch's cache of fake results, not one for each entry.

Before it stores a result, the cache rebuilds it, only to compare the two tensors' dispatch keys.
Those do not depend on sizes, and with symbolic ones this is half the cost of a new call.
"""

from collections.abc import Hashable
from types import ModuleType
from typing import Any

import torch
from torch._subclasses import fake_tensor

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing import layouts
from lowerkit._tracing.sizes import proxy_mode

_DESCRIBE, _REBUILD = "_get_output_info_for_cache_entry", "_output_from_cache_entry"


class _Trials(dict[Hashable, Any]):
    """The first trial tensor of each kind."""

    wanted: Hashable = None  # the kind of the result that is being stored


def _hint(size: Any) -> int | None:
    """None unless the size has a hint, and cannot be negative. A trial may guard on others."""
    if type(size) is int:
        return size
    expression = getattr(size.node, "_expr", None)
    return size.node._hint if expression is not None and expression.is_nonnegative else None


def _kind(func: Any, args: Any, result: Any) -> Hashable:
    """All that decides the trial's dispatch keys, or None if the trial may have other effects."""
    is_plain = type(result) is fake_tensor.FakeTensor and result._has_symbolic_sizes_strides
    if not is_plain or result.is_nested or type(func) is not torch._ops.OpOverload:
        return None
    dims: list[Any] = [_hint(size) for size in layouts.dims_of(result)]
    if None in dims or proxy_mode() is not None:
        return None
    tensors = [result]
    if func.is_view or func is torch.ops.aten._unsafe_view.default:
        if not args or type(args[0]) is not fake_tensor.FakeTensor:
            return None
        rank, room = result.dim(), _hint(layouts.storage_size(args[0]))
        last = dims[-1] + sum((dims[axis] - 1) * dims[rank + axis] for axis in range(rank))
        if room is None or (last + 1) * result.element_size() > room:
            return None  # the trial enlarges the storage that it views
        tensors.append(args[0])
    traits = (
        (x.dtype, x.fake_device, x.requires_grad, torch._C._dispatch_keys(x).raw_repr())
        for x in tensors
    )
    return *traits, torch.is_inference_mode_enabled(), torch.is_grad_enabled()


def install(_: ModuleType, patch: Patch) -> None:
    steps = _DESCRIBE, _REBUILD, "_get_output_tensor_from_cache_entry"
    require_fingerprint(
        fake_tensor,
        [f"FakeTensorMode.{step}" for step in steps],
        {
            "4995e1def3": "torch 2.13 and 2.14",
            "ad4a0fc55a": "torch 2.15",
            "9a63f4d8a6": "torch 2.16",
        },
    )

    def describing(stock: Stock) -> Stock:
        def describe(mode: Any, state: Any, key: Any, func: Any, args: Any, *rest: Any) -> Any:
            if (scope := this_thread.scope) is None or layouts.is_overheard():
                return stock(mode, state, key, func, args, *rest)
            trials = scope.table(_Trials)
            trials.wanted = _kind(func, args, rest[-1])
            try:
                return stock(mode, state, key, func, args, *rest)
            finally:
                trials.wanted = None

        return describe

    def rebuilding(stock: Stock) -> Stock:
        def rebuild(*args: Any) -> Any:
            scope = this_thread.scope
            if scope is None or (trials := scope.table(_Trials)).wanted is None:
                return stock(*args)
            kind, trials.wanted = trials.wanted, None
            if kind in trials:
                patch.count_step()
            else:
                trials[kind] = stock(*args)
            return trials[kind]

        return rebuild

    patch.layer(fake_tensor.FakeTensorMode, _DESCRIBE, describing)
    patch.layer(fake_tensor.FakeTensorMode, _REBUILD, rebuilding)
