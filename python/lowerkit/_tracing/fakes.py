"""Makes fake tensors that have given sizes, with no arithmetic on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.sym_node import SymNode

_META = torch.device("meta")


def copy_of_size(fields: dict[str, Any]) -> SymNode:
    """A new node from the `vars` of another."""
    size = object.__new__(SymNode)
    size.__dict__ = fields.copy()
    return size


class Storage:
    """The memory of fake tensors, made when the first of them is."""

    __slots__ = ("_holder", "_size")

    def __init__(self, size: Any, holder: torch.Tensor | None = None) -> None:
        self._size, self._holder = size, holder

    def tensor(self, dtype: torch.dtype, dims: Sequence[Any]) -> torch.Tensor:
        """A meta tensor in it of these very sizes, strides and offset. It has computed nothing."""
        if self._holder is None:
            self._holder = torch.empty((self._size,), dtype=torch.uint8, device=_META)
        base = torch.empty(0, dtype=dtype, device=_META)
        torch._functionalize_unsafe_set(base, self._holder)
        rank = len(dims) // 2
        return base.as_strided(dims[:rank], dims[rank:-1], dims[-1])


class FakeMaker:
    """Wraps meta tensors for one mode. A new fake tensor's attributes depend only on its device."""

    def __init__(self, mode: Any) -> None:
        self.mode = mode
        self._attributes: dict[torch.device, dict[str, Any]] = {}

    def wrap(self, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
        attributes = self._attributes.get(device)
        if attributes is None:
            fake: torch.Tensor = FakeTensor(self.mode, meta, device)
            is_watched = torch._export.config.detect_non_strict_fake_tensor_leaks
            if not is_watched and "_debug_trace" not in vars(fake):
                self._attributes[device] = dict(vars(fake))
            return fake
        fake = torch.Tensor._make_subclass(
            FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device
        )
        if self.mode._allow_unsafe_data_ptr_access:
            torch._C._set_warn_deprecated_on_mutable_data_ptr(fake)
        else:
            torch._C._set_throw_on_mutable_data_ptr(fake)
        fake.__dict__.update(attributes)
        return fake
