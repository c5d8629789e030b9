"""Gives each backend's copy of a program the model's own weights, until either is written to."""

from types import ModuleType
from typing import Any

import torch

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint
from lowerkit._hooks.lowering_steps import is_lowering
from lowerkit._weights import lazy_copies


def _is_ours() -> bool:
    return is_lowering() and not torch._C._len_torch_dispatch_stack()


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        torch.nn.parameter, ["Parameter.__deepcopy__"], {"892ee0b02d": "torch 2.13 to 2.15"}
    )
    require_fingerprint(
        torch.storage, ["_StorageBase.__deepcopy__"], {"3f44650a77": "torch 2.13 to 2.15"}
    )

    def share(storage: Any) -> Any:
        copy = lazy_copies.of_storage(storage)
        if copy is not None:
            patch.count_step()
        elif storage.device.type == "cpu" and storage.nbytes() >= lazy_copies.MIN_BYTES:
            patch.count_skipped_step("memory that something else holds too")
        return copy

    # Each puts its copy in the memo, where stock's function then finds it.
    def copy_parameter(stock: Stock, weight: Any, memo: dict[Any, Any]) -> Any:
        is_new = type(weight) is torch.nn.Parameter and id(weight) not in memo and _is_ours()
        can_share = is_new and lazy_copies.fills_storage(weight)
        if can_share and (copy := share(weight.untyped_storage())) is not None:
            values = lazy_copies.upon(copy, weight)
            memo[id(weight)] = torch.nn.Parameter(values, weight.requires_grad)
        return stock(weight, memo)

    def copy_storage(stock: Stock, storage: Any, memo: dict[Any, Any]) -> Any:
        is_new = storage._cdata not in memo.get("torch", ()) and _is_ours()
        if is_new and (copy := share(storage)) is not None:
            memo.setdefault("torch", {})[storage._cdata] = copy
        return stock(storage, memo)

    patch.wrap(torch.nn.Parameter, "__deepcopy__", copy_parameter)
    patch.wrap(torch.storage._StorageBase, "__deepcopy__", copy_storage)
