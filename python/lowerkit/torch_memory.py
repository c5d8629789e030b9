"""Shows a torch tensor's memory as an ndarray, after making sure that it has any."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from lowerkit import _C
from lowerkit.errors import UnreadableTensorError

# The most that comes over from another device at a time.
PIECE_BYTES = 16 << 20

_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STORED_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_DISPATCH_DISABLED = torch.Tensor.__torch_dispatch__


def _numpy_types() -> dict[Any, tuple[np.dtype[Any], Any]]:
    """For each torch dtype, its NumPy twin, and the dtype that carries it there if torch cannot."""
    types = {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        name = str(dtype).removeprefix("torch.")
        if hasattr(ml_dtypes, name):
            types[dtype] = np.dtype(getattr(ml_dtypes, name)), _CARRIERS[dtype.itemsize]
        elif name in np.sctypeDict:
            types[dtype] = np.dtype(name), None
    return types


_NUMPY_TYPES = _numpy_types()


def _why_class_is_unreadable(tensor: torch.Tensor) -> str | None:
    if type(tensor).__torch_dispatch__ is _DISPATCH_DISABLED:
        return None
    names = {cls.__name__ for cls in type(tensor).__mro__}
    if "FakeTensor" in names:
        return "it is a FakeTensor, which has no data"
    if "DTensor" in names:
        # Gathering is a collective call, and would hang a script that saves on one rank only.
        return "it is a DTensor; gather it on every rank with full_tensor() first"
    return f"it is a {type(tensor).__name__}, a tensor subclass that keeps its data elsewhere"


def why_unreadable(tensor: torch.Tensor) -> str | None:
    if type(tensor) not in _PLAIN_CLASSES:
        if torch.nn.parameter.is_lazy(tensor):
            return "it is an uninitialized parameter, which has no data"
        if reason := _why_class_is_unreadable(tensor):
            return reason
    if tensor.is_nested:
        return "it is a nested tensor, which has no single shape"
    if not tensor.is_cpu:
        return "it is a meta tensor, which has no data" if tensor.is_meta else None
    if tensor.layout is not torch.strided:
        return None
    try:
        held = tensor.untyped_storage().nbytes()
    except RuntimeError:
        return "it has no storage; a torch.func transform may have wrapped it"
    needed = _C.reach(tensor.shape, tensor.stride(), tensor.storage_offset()) * tensor.itemsize
    if held < needed and tensor.dtype in _NUMPY_TYPES.keys() | _STORED_AS.keys():
        return f"its storage was freed or shrunk: it holds {held} of {needed} bytes"
    return None


def _refuse_type(dtype: torch.dtype) -> UnreadableTensorError:
    return UnreadableTensorError(
        f"cannot read the tensor: neither NumPy nor ml_dtypes has a type for {dtype}; "
        f"a view as {_CARRIERS.get(dtype.itemsize)} gives its bits"
    )


def _made_plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values as a dense CPU tensor with no lazy sign, copied only if need be."""
    tensor = tensor.detach()
    if tensor.dtype in _STORED_AS:
        tensor = tensor.int_repr()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor._is_zerotensor():
        tensor = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
    return tensor.cpu().resolve_conj().resolve_neg()


def _check_limits(tensor: torch.Tensor) -> None:
    most_axes = 64 if int(np.__version__.partition(".")[0]) >= 2 else 32
    if tensor.ndim > most_axes:
        raise ValueError(f"the tensor has rank {tensor.ndim}; NumPy holds {most_axes} at most")
    if tensor.numel() * tensor.itemsize > np.iinfo(np.intp).max:
        raise OverflowError(f"the size in bytes of shape {tuple(tensor.shape)} overflows")


def _convert(tensor: torch.Tensor, *, pin: bool) -> NDArray[Any]:
    _check_limits(tensor)
    if (stored := _STORED_AS.get(tensor.dtype, tensor.dtype)) not in _NUMPY_TYPES:
        raise _refuse_type(tensor.dtype)
    numpy_type, carrier = _NUMPY_TYPES[stored]
    # A fake or tracing mode would turn these views into tensors with no data.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        plain = _made_plain(tensor)
        if carrier is not None:
            plain = plain.view(carrier)
        array: NDArray[Any] = plain.numpy() if pin or not plain.numel() else np.from_dlpack(plain)
    return array.view(numpy_type)


def as_array(tensor: torch.Tensor, *, pin: bool = True) -> NDArray[Any]:
    """The tensor's values, with its own strides and sharing its memory wherever it can.

    A quantized tensor gives its stored integers. With `pin`, torch will never again resize the
    storage, so the array stays valid. An export must leave the model as it was, and does without.
    """
    if reason := why_unreadable(tensor):
        raise UnreadableTensorError(f"cannot read the tensor: {reason}")
    if pin and not torch._C._len_torch_dispatch_stack():
        # The common case, in as few calls as it can be done. The long way explains any failure.
        try:
            numpy_type, carrier = _NUMPY_TYPES[tensor.dtype]
            array: NDArray[Any]
            if carrier is None:
                array = tensor.numpy(force=True)
            else:
                array = tensor.view(carrier).numpy(force=True).view(numpy_type)
            return array
        except (KeyError, TypeError, ValueError, RuntimeError):
            pass
    return _convert(tensor, pin=pin)


def is_viewable(tensor: torch.Tensor) -> bool:
    """Whether `as_array` needs no copy."""
    return bool(
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def in_pieces(tensor: torch.Tensor) -> Iterator[NDArray[Any]]:
    """The tensor's values in C order, as arrays that each took a bounded copy at most."""
    size = tensor.numel() * tensor.itemsize
    can_slice = tensor.layout is torch.strided and not tensor.is_quantized
    if size <= PIECE_BYTES or is_viewable(tensor) or not can_slice:
        yield as_array(tensor, pin=False)
        return
    rows = PIECE_BYTES // (size // len(tensor))
    for start in range(0, len(tensor), rows or 1):
        with torch._C._DisableTorchDispatch():
            piece = tensor.detach()[start : start + rows] if rows else tensor.detach()[start]
        yield from in_pieces(piece)
