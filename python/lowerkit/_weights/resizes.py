"""Keeps storages that are shared by copy-on-write safe to resize.

Some releases of torch give such a storage new memory but leave it marked as shared, and its next
write fails an internal assert. So while one is alive, each way to resize ends the sharing first.
The guards follow the storages and not `patch()`, since a model outlives `unpatch()`.
"""

import contextlib
import functools
import threading
import weakref
from typing import Any

import torch

from lowerkit._frames import as_if_direct

_C: Any = torch._C
_METHODS = (
    (torch.UntypedStorage, "resize_"),
    (torch.Tensor, "resize_"),
    (torch.Tensor, "resize_as_"),
)
# Reentrant, since the collector may free a storage at any point.
_lock = threading.RLock()
_storages: set[int] = set()
_guards: dict[tuple[type, str], Any] = {}


@functools.cache
def _is_needed() -> bool:
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        storage = torch._lazy_clone(torch.empty(1, device="cpu")).untyped_storage()
    try:
        storage.resize_(64).data_ptr()
    except RuntimeError:
        return True
    return False


def _end_sharing(item: Any) -> None:
    # Some tensors have no storage to ask for.
    with _C.DisableTorchFunction(), contextlib.suppress(RuntimeError):
        storage = item.untyped_storage() if isinstance(item, torch.Tensor) else item
        if id(storage) in _storages:
            storage.data_ptr()


def _guarded_method(owner: type, name: str) -> Any:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def resize(self: Any, *args: Any, **kwargs: Any) -> Any:
        _end_sharing(self)
        return as_if_direct(stock)(self, *args, **kwargs)

    return resize


def _forget(key: int) -> None:
    with _lock:
        _storages.discard(key)
        while _guards and not _storages:
            (owner, name), method = _guards.popitem()
            if vars(owner).get(name) is method:
                delattr(owner, name)


def guard(storage: Any) -> None:
    """Lasts as long as the storage does."""
    with _lock:
        if id(storage) in _storages or not _is_needed():
            return
        _storages.add(id(storage))
        weakref.finalize(storage, _forget, id(storage))
        for owner, name in _METHODS:
            if name not in vars(owner):  # torch's own is inherited
                _guards[owner, name] = _guarded_method(owner, name)
                setattr(owner, name, _guards[owner, name])
