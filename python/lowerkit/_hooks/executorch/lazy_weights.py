"""Gives each backend's copy of a program the model's own weights, until either is written to."""

import itertools
import sys
import traceback
from types import ModuleType
from typing import Any

import torch

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint
from lowerkit._hooks.lowering_steps import is_lowering
from lowerkit._weights import lazy_copies

# From our wrapper of a storage's copy up to that of its tensor, with room for other wrappers.
_MOST_FRAMES = 10


def _is_ours() -> bool:
    return is_lowering() and not torch._C._len_torch_dispatch_stack()


def _tensor_being_copied() -> Any:
    """Read from the stack, since subclasses know `Tensor.__deepcopy__` by its identity."""
    code, callers = torch.Tensor.__deepcopy__.__code__, traceback.walk_stack(sys._getframe())
    near = (frame for frame, _ in itertools.islice(callers, _MOST_FRAMES))
    return next((frame.f_locals["self"] for frame in near if frame.f_code is code), None)


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        torch.nn.parameter, ["Parameter.__deepcopy__"], {"892ee0b02d": "torch 2.13 to 2.15"}
    )
    require_fingerprint(
        torch.storage, ["_StorageBase.__deepcopy__"], {"3f44650a77": "torch 2.13 to 2.15"}
    )

    def share(tensor: torch.Tensor) -> Any:
        copy, storage = lazy_copies.of_storage(tensor), tensor.untyped_storage()
        if copy is not None:
            patch.count_step()
        elif storage.device.type == "cpu" and storage.nbytes() >= lazy_copies.MIN_BYTES:
            patch.count_skipped_step("memory that something else holds too")
        return copy

    # Each puts its copy in the memo, where stock's function then finds it.
    def copy_parameter(stock: Stock, weight: Any, memo: dict[Any, Any]) -> Any:
        is_new = type(weight) is torch.nn.Parameter and id(weight) not in memo and _is_ours()
        can_share = is_new and lazy_copies.fills_storage(weight)
        if can_share and (copy := share(weight)) is not None:
            values = lazy_copies.upon(copy, weight)
            memo[id(weight)] = torch.nn.Parameter(values, weight.requires_grad)
        return stock(weight, memo)

    def copy_storage(stock: Stock, storage: Any, memo: dict[Any, Any]) -> Any:
        is_new = storage._cdata not in memo.get("torch", ()) and _is_ours()
        tensor = _tensor_being_copied() if is_new else None
        is_its_own = tensor is not None and tensor.untyped_storage() is storage
        if is_its_own and (copy := share(tensor)) is not None:
            memo.setdefault("torch", {})[storage._cdata] = copy
        return stock(storage, memo)

    patch.wrap(torch.nn.Parameter, "__deepcopy__", copy_parameter)
    patch.wrap(torch.storage._StorageBase, "__deepcopy__", copy_storage)
