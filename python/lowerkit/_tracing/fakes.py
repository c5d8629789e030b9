"""Makes fake tensors that have given sizes, with no arithmetic on them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.sym_node import SymNode

from lowerkit._tracing.sizes import SizeTable

_META = torch.device("meta")


def copy_of_size(fields: dict[str, Any]) -> SymNode:
    """A new node from the `vars` of another."""
    size = object.__new__(SymNode)
    for name, value in fields.items():  # Python 3.13.0 can overlook a new `__dict__`
        setattr(size, name, value)
    return size


class Storage:
    """The memory of fake tensors, made when the first of them is."""

    __slots__ = ("holder", "size")

    def __init__(self, size: Any, holder: torch.Tensor | None = None) -> None:
        self.size, self.holder = size, holder


def _unchecked(size: SymNode) -> tuple[Any, Any]:
    """Scripts that pass torch's checks of a size, and those of a view's reach."""
    yes, no, zero = size.wrap_bool(True), size.wrap_bool(False), size.wrap_int(0)
    signs = {operator.ge: yes}
    reach = dict.fromkeys([operator.add, operator.sub, operator.mul], zero)
    return signs.get, {**signs, **reach, operator.le: yes, operator.eq: no}.get


def _upon(holder: torch.Tensor, dtype: torch.dtype, dims: tuple[int, ...]) -> torch.Tensor:
    """A meta tensor in the holder's memory."""
    rank, tensor = len(dims) // 2, torch.empty(0, dtype=dtype, device=_META)
    with torch._C._AutoDispatchBelowADInplaceOrView():  # which would count a write
        return tensor.set_(holder.untyped_storage(), dims[-1], dims[:rank], dims[rank:-1])


def _static(storage: Storage, dtype: torch.dtype, dims: tuple[int, ...]) -> torch.Tensor:
    if storage.holder is None:
        rank = len(dims) // 2
        tensor = torch.empty_strided(dims[:rank], dims[rank:-1], dtype=dtype, device=_META)
        if not dims[-1] and tensor.untyped_storage().nbytes() == storage.size:
            storage.holder = tensor
            return tensor
        storage.holder = torch.empty((storage.size,), dtype=torch.uint8, device=_META)
    return _upon(storage.holder, dtype, dims)


class FakeMaker:
    """Makes the tensors of one mode."""

    def __init__(self, mode: Any, table: SizeTable) -> None:
        self.mode, self._table = mode, table
        self._scripts: tuple[Any, Any] | None = None
        # A new fake tensor's attributes depend only on its device.
        self._attributes: dict[torch.device, dict[str, Any]] = {}

    def meta(self, storage: Storage, dtype: torch.dtype, dims: Sequence[Any]) -> torch.Tensor:
        """A meta tensor of these very sizes, strides and offset. It has computed nothing.

        Stock has made one like it. To check the sizes again would take long, and could add guards.
        """
        room = storage.size if storage.holder is None else storage.holder.untyped_storage().nbytes()
        if torch.SymInt not in map(type, (*dims, room)):
            return _static(storage, dtype, tuple(dims))
        if self._scripts is None:
            size = next(x.node for x in (*dims, room) if type(x) is torch.SymInt)
            self._scripts = _unchecked(size)
        try:
            with self.mode.shape_env.suppress_guards():
                return self._view(storage, dtype, dims, self._scripts)
        finally:
            self._table.script = None

    def _view(
        self, storage: Storage, dtype: torch.dtype, dims: Sequence[Any], scripts: tuple[Any, Any]
    ) -> torch.Tensor:
        if storage.holder is None:
            self._table.script = scripts[0]
            storage.holder = torch.empty((storage.size,), dtype=torch.uint8, device=_META)
        base = _upon(storage.holder, dtype, (0, 1, 0))
        rank, self._table.script = len(dims) // 2, scripts[1]
        return base.as_strided(dims[:rank], dims[rank:-1], dims[-1])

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
