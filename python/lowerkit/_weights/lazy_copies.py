"""Copies of weights that share memory until either side is written to, by torch's copy-on-write."""

import types
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lowerkit._weights import resizes

# Below this a real copy costs little.
MIN_BYTES = 256 << 10
_C: Any = torch._C


def _share(storage: Any) -> Any:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        copy = torch._lazy_clone(whole).untyped_storage()
    resizes.guard(storage)
    resizes.guard(copy)
    return copy


def of_storage(tensor: torch.Tensor) -> Any:
    """A lazy copy of the tensor's storage, or None if a real one must be made.

    torch would miss a write from outside, and its own writes move the values to new memory. DLPack
    and NumPy hand out memory by holding a tensor, so nothing may hold this one or its storage.
    """
    storage = tensor.untyped_storage()
    if (
        type(storage) is not torch.UntypedStorage
        or storage.device.type != "cpu"
        or storage.nbytes() < MIN_BYTES
        or not storage.resizable()
        or tensor._use_count() > 1
        or _C._storage_Use_Count(storage._cdata) > 2  # its tensor, and `storage`
    ):
        return None
    try:
        return _share(storage)
    except RuntimeError:  # memory that torch's allocator does not own
        return None


def fills_storage(tensor: torch.Tensor) -> bool:
    """Whether it is a plain tensor that has each item of its storage once, and as it is stored."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    if not tensor.is_cpu or tensor.is_neg() or tensor.is_conj() or not _C._has_storage(tensor):
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != reach:
            return False
        reach *= size
    is_whole = reach * tensor.itemsize == tensor.untyped_storage().nbytes()
    return is_whole and not tensor.storage_offset()


def upon(storage: Any, like: torch.Tensor) -> torch.Tensor:
    """A tensor with this storage, and with the type and layout of another."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        empty = torch.empty(0, dtype=like.dtype, device="cpu")
        return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def is_shared(tensor: torch.Tensor) -> bool:
    return bool(_C._is_cow_tensor(tensor))


def frozen_array(tensor: torch.Tensor, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A shared tensor's values as they are now. `numpy()` would have torch copy them."""
    own = upon(_share(tensor.untyped_storage()), tensor)
    interface = {
        "version": 3,
        "data": (_C._data_address(own) + own.storage_offset() * own.itemsize, True),
        "shape": tuple(own.shape),
        "strides": tuple(stride * own.itemsize for stride in own.stride()),
        "typestr": f"V{own.itemsize}",
    }
    owner: Any = types.SimpleNamespace(__array_interface__=interface, tensor=own)
    return np.asarray(owner).view(dtype)
