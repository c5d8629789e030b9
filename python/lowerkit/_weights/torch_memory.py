"""Shows a torch tensor's memory as an ndarray, after making sure that it has any."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from lowerkit import _C
from lowerkit._weights import lazy_copies
from lowerkit.errors import UnreadableTensorError

# The most that comes over from another device at a time.
PIECE_BYTES = 16 << 20
# Up to here, the steps of `as_array` cost more than writing the tensor does.
_SMALL_BYTES = 64 << 10

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STORED_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
# These record operators to run later, and make every tensor a functional wrapper.
_LAZY_DEVICES = ("lazy", "xla")
_DISPATCH_DISABLED = torch.Tensor.__torch_dispatch__
_MOST_AXES = 64 if int(np.__version__.partition(".")[0]) >= 2 else 32

_to_dlpack = torch.utils.dlpack.to_dlpack
_active_dispatch_modes = torch._C._len_torch_dispatch_stack
# Outside of this, a fake or tracing mode would turn our views into tensors with no data.
_real_tensors = torch._C._DisableTorchDispatch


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
    with contextlib.suppress(RuntimeError):  # a wrapper's storage has no address
        if tensor.untyped_storage().data_ptr():
            return None
    return f"it is a {type(tensor).__name__}, a tensor subclass that keeps its data elsewhere"


def _indices_are_in_range(tensor: torch.Tensor) -> bool:
    """Checks a sparse tensor's indices. torch builds one unchecked, and to_dense() trusts it."""
    if tensor.is_mkldnn:
        return True
    if tensor.is_sparse:
        bounded = list(zip(tensor._indices(), tensor.shape, strict=False))
    else:
        by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        starts = tensor.crow_indices() if by_row else tensor.ccol_indices()
        places = tensor.col_indices() if by_row else tensor.row_indices()
        axis = starts.ndim - 1 + by_row
        is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        block = tensor.values().shape[axis + 1] if is_blocked else 1
        bounded = [(places, tensor.shape[axis] // block), (starts, places.shape[-1] + 1)]
    return all(((indices >= 0) & (indices < bound)).all() for indices, bound in bounded)


def _device_uses_storage(tensor: torch.Tensor) -> bool:
    """Whether the values are in the tensor's storage, as on a GPU. Some backends give a dummy."""
    if tensor.device.type in _LAZY_DEVICES or not torch._C._has_storage(tensor):
        return False
    return bool(tensor.untyped_storage().device.type != "meta")


def why_unreadable(tensor: torch.Tensor) -> str | None:
    if type(tensor) not in PLAIN_CLASSES:
        if torch.nn.parameter.is_lazy(tensor):
            return "it is an uninitialized parameter, which has no data"
        if reason := _why_class_is_unreadable(tensor):
            return reason
    if tensor.is_nested:
        return "it is a nested tensor, which has no single shape"
    if tensor.is_meta:
        return "it is a meta tensor, which has no data"
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or (
        torch._is_functional_tensor(tensor) and tensor.device.type not in _LAZY_DEVICES
    ):
        return "it is wrapped by a torch.func transform, and has no data of its own"
    if tensor.layout is not torch.strided:
        return None if _indices_are_in_range(tensor) else "its sparse indices are out of range"
    if not (tensor.is_cpu or _device_uses_storage(tensor)):
        return None
    held = tensor.untyped_storage().nbytes()
    needed = _C.reach(tensor.shape, tensor.stride(), tensor.storage_offset()) * tensor.itemsize
    if held < needed and (tensor.dtype in _STORED_AS or not tensor.is_quantized):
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
    if tensor.ndim > _MOST_AXES:
        raise ValueError(f"the tensor has rank {tensor.ndim}; NumPy holds {_MOST_AXES} at most")
    if tensor.numel() * tensor.itemsize > sys.maxsize:
        raise OverflowError(f"the size in bytes of shape {tuple(tensor.shape)} overflows")


def as_array(tensor: torch.Tensor, *, pin: bool = True) -> NDArray[Any]:
    """The tensor's values, with its own strides and sharing its memory wherever it can.

    A quantized tensor gives its stored integers. With `pin`, torch will never again resize the
    storage, so the array stays valid. An export must leave the model as it was, and does without.
    """
    # While a model is traced, sizes are tensors and every view is recorded.
    if (trace := torch._C._get_tracing_state()) is not None:
        torch._C._set_tracing_state(None)
        try:
            return as_array(tensor, pin=pin)
        finally:
            torch._C._set_tracing_state(trace)
    if reason := why_unreadable(tensor):
        raise UnreadableTensorError(f"cannot read the tensor: {reason}")
    _check_limits(tensor)
    if (stored := _STORED_AS.get(tensor.dtype, tensor.dtype)) not in _NUMPY_TYPES:
        raise _refuse_type(tensor.dtype)
    numpy_type, carrier = _NUMPY_TYPES[stored]
    with _real_tensors(), torch._C.DisableTorchFunction():
        plain = _made_plain(tensor)
        if not pin and plain.numel() and lazy_copies.is_shared(plain):
            return lazy_copies.frozen_array(plain, numpy_type)
        if carrier is not None:
            plain = plain.view(carrier)
        array: NDArray[Any] = plain.numpy() if pin or not plain.numel() else np.from_dlpack(plain)
    return array.view(numpy_type)


def try_permute(tensor: torch.Tensor, dim_order: Any, pin: bool = True) -> NDArray[Any] | None:
    """`to_numpy` of a plain tensor that is small or needs no copy, in as few calls as can be.

    DLPack drops a lazy sign and checks no storage, so those are looked at here.
    """
    try:
        numpy_type, carrier = _NUMPY_TYPES[tensor.dtype]
        if tensor.is_neg() or (numpy_type.kind == "c" and tensor.is_conj()):
            return None
        storage = tensor.untyped_storage()
        result: Any = _C.permute_small(
            _to_dlpack(tensor),
            dim_order,
            numpy_type,
            storage,
            storage.nbytes(),
            tensor.storage_offset(),
        )
        if pin and result is not None and result.base is storage and storage.resizable():
            # Only numpy() can pin a storage.
            if carrier is not None or _active_dispatch_modes():
                return None
            tensor.numpy(force=True)
    except (KeyError, BufferError, RuntimeError):
        return None
    return result  # type: ignore[no-any-return]


def small_array(tensor: torch.Tensor, most_bytes: int) -> NDArray[Any] | None:
    """The values in C order, if the tensor is plain and that small. It is left as it was."""
    if type(tensor) not in PLAIN_CLASSES or tensor.numel() * tensor.itemsize > most_bytes:
        return None
    return try_permute(tensor, None, pin=False)


def is_viewable(tensor: torch.Tensor) -> bool:
    """Whether `as_array` needs no copy."""
    return bool(
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def in_pieces(tensor: torch.Tensor) -> Iterator[NDArray[Any]]:
    """The tensor's values in C order, as arrays that each took a bounded copy at most."""
    is_whole = tensor.layout is torch.strided and tensor.is_contiguous()
    if is_whole and (array := small_array(tensor, _SMALL_BYTES)) is not None:
        yield array
        return
    size = tensor.numel() * tensor.itemsize
    can_slice = tensor.layout is torch.strided and not tensor.is_quantized
    if size <= PIECE_BYTES or is_viewable(tensor) or not can_slice:
        yield as_array(tensor, pin=False)
        return
    rows = PIECE_BYTES // (size // len(tensor))
    for start in range(0, len(tensor), rows or 1):
        with _real_tensors():
            piece = tensor.detach()[start : start + rows] if rows else tensor.detach()[start]
        yield from in_pieces(piece)
