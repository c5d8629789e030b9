"""The tensor engine's public face: permute, cast and pack in one pass."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from lowerkit import _C
from lowerkit._weights import stream
from lowerkit.settings import get_num_threads

# In the order of lk_narrow.
_NARROW = [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
_PAIRS = [(np.float32, narrow) for narrow in _NARROW] + [(narrow, np.float32) for narrow in _NARROW]
_CASTS = {(np.dtype(source), np.dtype(result)): n for n, (source, result) in enumerate(_PAIRS)}

# C starts no thread below this, so the count need not be looked up.
_ONE_THREAD_ITEMS = 1 << 16
# Past this much work NumPy gives up on an exact answer, and we assume an overlap.
_OVERLAP_EFFORT = 1 << 16

# The quick path for each plain class of torch tensor. It is filled when the first such tensor comes
# by, since this module never imports torch.
_shortcuts: dict[type, Callable[[Any, Any], NDArray[Any] | None]] = {}


def _as_array(tensor: object) -> NDArray[Any]:
    if isinstance(tensor, (np.ndarray, np.generic)):
        return np.asarray(tensor)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor or an ndarray, not {type(tensor).__name__}")
    from lowerkit._weights import torch_memory

    if not _shortcuts:
        _shortcuts.update(dict.fromkeys(torch_memory.PLAIN_CLASSES, torch_memory.try_permute))
    return torch_memory.as_array(tensor)


def permuted_view(tensor: Any, dim_order: Sequence[int] | None) -> NDArray[Any]:
    """The values of `tensor.permute(dim_order)`, with whatever strides that gives."""
    array = _as_array(tensor)
    if dim_order is None:
        return array
    try:
        # NumPy narrows each axis to a C int without a check.
        if not len(dim_order) or -64 <= min(dim_order) <= max(dim_order) < 64:
            return array.transpose(dim_order)
    except TypeError:
        raise TypeError(f"dim_order must be a sequence of integers, not {dim_order!r}") from None
    except ValueError:
        pass
    raise ValueError(
        f"dim_order {tuple(dim_order)} is not a permutation of the tensor's {array.ndim} dimensions"
    )


def _overlaps(first: NDArray[Any], second: NDArray[Any]) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_OVERLAP_EFFORT)
    except np.exceptions.TooHardError:
        return True


def _check_out(out: object, array: NDArray[Any], dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be an ndarray, not {type(out).__name__}")
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {dtype}")
    if out.shape != array.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {array.shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    if not out.flags.c_contiguous:
        raise ValueError("out must be C-contiguous")
    if _overlaps(out, array):
        raise ValueError("out overlaps the source tensor")


def _result_type(dtype: Any) -> np.dtype[Any]:
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    result: np.dtype[Any] = np.dtype(dtype)
    return result


def to_numpy(
    tensor: Any,
    dim_order: Sequence[int] | None = None,
    *,
    dtype: DTypeLike = None,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """Permute and convert a tensor in one pass, into a C-contiguous array.

    Args:
        tensor: A torch tensor on any device, or an ndarray. A quantized one gives its integers.
        dim_order: The order of the result's axes, as for `permute`. None keeps the order.
        dtype: The result's type, from NumPy, ml_dtypes or torch. None keeps the type.
        out: A writable C-contiguous array of the result's shape and type, to take the result.

    Returns:
        The values of `tensor.permute(dim_order)`. It is a view of `tensor` if no copy is needed.

    Raises:
        UnreadableTensorError: The tensor has no values, as a meta or a freed one.

    Example:
        >>> lowerkit.to_numpy(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), (1, 0), dtype="float16")
        array([[1., 3.],
               [2., 4.]], dtype=float16)
    """
    if dtype is None and out is None and (shortcut := _shortcuts.get(type(tensor))):
        result = shortcut(tensor, dim_order)
        if result is not None:
            return result
    array = permuted_view(tensor, dim_order)
    threads = 1 if array.size < _ONE_THREAD_ITEMS else get_num_threads()
    source_type = array.dtype
    result_type = source_type if dtype is None else _result_type(dtype)
    if out is not None:
        _check_out(out, array, result_type)
    if dtype is None or result_type == source_type:
        if out is None and array.flags.c_contiguous and not source_type.hasobject:
            return array
        return _C.copy(array, source_type if out is None else out, None, threads)
    cast = _CASTS.get((source_type, result_type))
    if cast is not None:
        return _C.copy(array, result_type if out is None else out, cast, threads)
    if out is None:
        return array.astype(result_type, order="C")
    np.copyto(out, array, casting="unsafe")
    return out


def pack(
    tensor: Any,
    bits: int,
    dim_order: Sequence[int] | None = None,
    *,
    low: int | None = None,
    high: int | None = None,
    bias: int = 0,
) -> bytes:
    """Pack a tensor's integers into fields of a fixed width, from the lowest bit up.

    Fields are signed if the tensor's type is, and there is no bias.

    Args:
        tensor: A torch tensor or an ndarray of integers.
        bits: The width of a field: 1 to 8, or a multiple of 8 up to 64.
        dim_order: The order in which the axes are read, as for `permute`.
        low, high: The range that each value must lie in. By default, all that a field can hold.
        bias: What is added to each value before it is stored.

    Raises:
        ValueError: A value is out of range. The message gives its index in the result.

    Example:
        >>> lowerkit.pack(torch.tensor([1, 2, -1, 7], dtype=torch.int8), 4).hex()
        '217f'
    """
    array = permuted_view(tensor, dim_order)
    bits, bias = operator.index(bits), operator.index(bias)
    if not 1 <= bits <= 64:
        raise ValueError(f"a field has 1 to 64 bits, not {bits}")
    lowest = -(1 << bits - 1) if array.dtype.kind == "i" and not bias else -bias
    low = lowest if low is None else operator.index(low)
    high = min(lowest + (1 << bits), 1 << 63) - 1 if high is None else operator.index(high)
    return stream.join([stream.Packed(array, bits, low, high, bias)])
