"""Reads each kind of onnx_ir tensor as segments, without a full copy where its class allows."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir import tensor_adapters
from torch.onnx._internal.exporter import _core

from lowerkit._weights import stream, torch_memory
from lowerkit.errors import UnreadableTensorError

# Exact classes only: a subclass may have bytes of its own making.
TORCH_CLASSES = (_core.TorchTensor, tensor_adapters.TorchTensor)

_TINY_BYTES = 256


class ComputedTensor(ir.Tensor):  # type: ignore[misc]
    """Takes no memory until its array is asked for. It then keeps that, since it may be edited."""

    def __init__(
        self, fetch: Callable[[], Iterator[stream.Segment]], dtype: Any, dims: Sequence[int]
    ) -> None:
        super().__init__(self, dtype, shape=ir.Shape(dims))  # any array-like object will do
        del self._raw
        self._fetch = fetch

    @functools.cached_property
    def _raw(self) -> Any:
        return np.frombuffer(bytearray(self.tobytes()), self.dtype.numpy()).reshape(self.shape.dims)

    def segments(self) -> Iterator[stream.Segment]:
        return iter([self._raw]) if "_raw" in vars(self) else self._fetch()

    def tobytes(self) -> bytes:
        return stream.join([stream.Payload(self.name, self.nbytes, self.segments)])

    def tofile(self, file: stream.Writable) -> None:
        stream.write(file, self.segments())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain tensor."""
        labels = {slot: getattr(self, slot) for slot in ir.Tensor.__base__.__slots__}
        return ir.Tensor, (self._raw, self.dtype), (None, labels)


def _require_readable(name: str, tensor: Any) -> None:
    if type(tensor) is ir.ExternalTensor and not tensor.valid():
        raise ValueError(f"cannot save the weight {name!r}: its data file has been overwritten")
    if type(tensor) in TORCH_CLASSES and (reason := torch_memory.why_unreadable(tensor.raw)):
        raise UnreadableTensorError(
            f"cannot save the weight {name!r}: {reason}. Give the program real weights with "
            "apply_weights(), or save it with include_initializers=False"
        )


def _from_torch(name: str, tensor: Any) -> Iterator[stream.Segment]:
    raw = tensor.raw
    if tensor.dtype.itemsize < 1:  # torch holds these packed already
        raw = raw.detach().view(torch.uint8)
    return torch_memory.in_pieces(raw)


def _from_array(name: str, tensor: Any) -> Iterator[stream.Segment]:
    yield tensor.numpy() if tensor.dtype.itemsize >= 1 else tensor.tobytes()


def _from_packed(name: str, tensor: Any) -> Iterator[stream.Segment]:
    yield tensor.numpy_packed()


def _from_lazy(name: str, tensor: Any) -> Iterator[stream.Segment]:
    computed = tensor._evaluate()
    _require_readable(name, computed)
    return _segments(name, computed)


def _from_file(name: str, tensor: Any) -> Iterator[stream.Segment]:
    if hasattr(tensor, "_check_path_containment"):  # onnx-ir 0.1 allows any path
        tensor._check_path_containment()
    offset, size = tensor.offset or 0, tensor.length or tensor.nbytes
    with open(tensor.path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < offset + size:
            raise OSError(f"{tensor.path!r} is too short to hold the weight {name!r}")
        yield stream.FileRange(file.fileno(), offset, size)


_READERS: dict[type, Callable[[str, Any], Iterator[stream.Segment]]] = {
    **dict.fromkeys(TORCH_CLASSES, _from_torch),
    ir.Tensor: _from_array,
    ComputedTensor: lambda _, tensor: tensor.segments(),
    ir.PackedTensor: _from_packed,
    ir.LazyTensor: _from_lazy,
    ir.ExternalTensor: _from_file,
}


def _segments(name: str, tensor: Any) -> Iterator[stream.Segment]:
    reader = _READERS.get(type(tensor))
    return iter([tensor.tobytes()]) if reader is None else reader(name, tensor)


def tiny_array(tensor: Any) -> NDArray[Any] | None:
    """The values of a plain tensor that is copied sooner than a stub could stand in for it."""
    if type(tensor) is ir.Tensor:
        array = tensor.raw
    elif type(tensor) in TORCH_CLASSES:
        array = torch_memory.small_array(tensor.raw, _TINY_BYTES)
    else:
        return None
    is_tiny = type(array) is np.ndarray and array.nbytes <= _TINY_BYTES
    return array if is_tiny and array.shape == tensor.shape.dims else None


def payload_of(name: str, tensor: Any) -> stream.Payload:
    """Refuses at once a tensor that is known to have no data."""
    _require_readable(name, tensor)
    return stream.Payload(name, tensor.nbytes, lambda: _segments(name, tensor))
