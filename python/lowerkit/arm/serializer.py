"""A TosaSerializer that holds stubs for large constants, and splices them in when it serializes."""

import inspect
import os
import struct
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tosa_serializer

from lowerkit import _C
from lowerkit._weights import change_guard, stream

__all__ = ["TosaSerializer"]

_Stock: Any = tosa_serializer.TosaSerializer

LARGEST_FLATBUFFER = 2**31 - 1
# A stub costs more than a copy of this many bytes does.
SMALL_CONSTANT = 1024
_ALIGNMENT = 64
# The packages that a serializer's classes come from, unless a user has extended it.
_KNOWN_PACKAGES = {"builtins", "pybind11_builtins", "tosa_serializer", "executorch", "lowerkit"}
_OPTIONS = [
    "pathPrefix",
    "constMode",
    "targetMajor",
    "targetMinor",
    "targetPatch",
    "targetDraft",
    "fb_size_cap",
]


class _Deferred(NamedTuple):
    """A constant whose tensor holds a stub, found by the numbers of its region and block.

    We cannot keep the tensor itself: it owns the serializer, and that cycle would never be freed.
    """

    region: int
    block: int
    data: stream.Payload


def _fill(tensor: Any, data: stream.Part) -> None:
    # The serializer converts data to the tensor's type. Only an INT8 is a plain copy.
    content, dtype = np.frombuffer(stream.join([data]), np.int8), tensor.dtype
    tensor.setDtype(tosa_serializer.DType.INT8)
    tensor.data = content
    tensor.setDtype(dtype)


def _stub_size(size: int) -> int:
    """A stub is as long as the data modulo the alignment, so the builder pads both alike."""
    return _ALIGNMENT + size % _ALIGNMENT


def _after_filling(name: str) -> Callable[..., Any]:
    def method(self: "TosaSerializer", *args: Any, **kwargs: Any) -> Any:
        self.fill_constants()
        return getattr(_Stock, name)(self, *args, **kwargs)

    method.__doc__ = f"Fill the constants in, and call stock's `{name}(*args, **kwargs)`."
    return method


class TosaSerializer(_Stock):  # type: ignore[misc]
    """A TOSA serializer that copies each large constant once, and only when it serializes.

    Until then, a constant that `process_node` has added stays in its tensor, which must not change.

    Args:
        *args, **kwargs: Those of `tosa_serializer.TosaSerializer`.

    Example:
        >>> graph = TosaSerializer("")
        >>> graph.serialize()[4:8]
        b'TOSA'
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._options = dict(zip(_OPTIONS, args, strict=False)) | kwargs
        self._is_experimental = False
        self._marker = os.urandom(16)
        self._deferred: list[_Deferred] = []

    def setExperimentalDevVersion(self) -> None:
        """Mark the flatbuffer as one of TOSA's development version, as stock does."""
        super().setExperimentalDevVersion()
        self._is_experimental = True

    def defer(self, tensor: Any, data: stream.Payload) -> None:
        """Give `tensor` a stub, and keep `data` to put in its place later.

        The tensor must be in the current block, under the payload's name.
        """
        stub = self._marker + struct.pack("<Q", len(self._deferred))
        _fill(tensor, stub.ljust(_stub_size(data.size), b"\0"))
        region = self.currRegion
        place = self.regions.index(region), region.basicBlocks.index(region.currBasicBlock)
        message = f"constant {data.name!r} was changed before serialize()"
        self._deferred.append(_Deferred(*place, change_guard.guarded(data, message)))

    def fill_constants(self) -> None:
        """Copy the constants into the serializer, as stock does, so that `tensor.data` is real."""
        while self._deferred:
            region, block, data = self._deferred[-1]
            tensor = self.regions[region].basicBlocks[block].tensors[data.name]
            if bytes(tensor.data).startswith(self._marker):  # or the caller has set other data
                _fill(tensor, data)
            self._deferred.pop()

    def _with_data_outside(self, skeleton: bytes) -> bytes:
        """Serializes the skeleton again, with each tensor's data after the flatbuffer.

        A serializer's size cap is fixed when it is made, so this needs a second one.
        """
        twin = _Stock(**self._options | {"fb_size_cap": 0})
        if self._is_experimental:
            twin.setExperimentalDevVersion()
        with tempfile.TemporaryDirectory(prefix="lowerkit-") as folder:
            path = os.path.join(folder, "skeleton.tosa")
            with open(path, "wb") as file:
                file.write(skeleton)
            if not twin.loadTosaFlatbuffer(path):
                raise ValueError("the serializer cannot read its own flatbuffer")
        return bytes(twin.serialize())

    def _spliced(self) -> list[stream.Part]:
        skeleton = super().serialize()
        sizes = tuple(deferred.data.size for deferred in self._deferred)
        size = len(skeleton) + sum(size - _stub_size(size) for size in sizes)
        if size > min(self._options.get("fb_size_cap", size), LARGEST_FLATBUFFER):
            skeleton = self._with_data_outside(skeleton)
        moved, places = _C.tosa_splice(skeleton, self._marker, sizes)
        parts: list[stream.Part] = []
        view, position = memoryview(moved), 0
        for start, end, index in sorted(places):
            parts += view[position:start], self._deferred[index].data
            position = end
        return [*parts, view[position:]]

    def serialize(self) -> bytes:
        """The flatbuffer. Raises RuntimeError if a constant has changed since it was added."""
        if self._deferred:
            try:
                parts = self._spliced()
            except ValueError as error:
                self.fall_back(str(error))
            else:
                return stream.join(parts)
        return bytes(super().serialize())

    def fall_back(self, reason: str) -> None:
        """Fill the constants in for stock to serialize. `reason` is why the splice cannot."""
        self.fill_constants()

    saveFileTosaFlatbuffer = _after_filling("saveFileTosaFlatbuffer")
    saveFileJson = _after_filling("saveFileJson")
    writeJson = _after_filling("writeJson")


def is_extended(graph: Any) -> bool:
    """Whether the serializer has a user's class or a user's `addConst`.

    That code may look at the values, so it must get them as it does from stock, and never a stub.
    """
    method = getattr(graph, "addConst", None)
    function: Any = getattr(method, "__func__", method)
    # Not its `__module__`, which functools.wraps copies from stock's.
    is_python = inspect.isfunction(function)
    home = function.__globals__.get("__name__", "") if is_python else type(function).__module__
    homes = [home, *(cls.__module__ for cls in type(graph).__mro__)]
    return any(name.partition(".")[0] not in _KNOWN_PACKAGES for name in homes)


def _give_data(graph: Any, tensor: Any, data: stream.Payload) -> None:
    if isinstance(graph, TosaSerializer) and data.size > SMALL_CONSTANT and not is_extended(graph):
        graph.defer(tensor, data)
    else:
        _fill(tensor, data)


def add_constant(graph: Any, shape: Sequence[int], dtype: Any, data: stream.Payload) -> None:
    """Adds a constant. A plain TosaSerializer gets its bytes at once, and ours may defer them."""
    is_repeated = data.name in graph.currRegion.currBasicBlock.tensors
    # From executorch 1.6, addConst merges equal constants, and all would be equal without data.
    add = getattr(graph, "addUnpooledConst", graph.addConst)
    tensor = add(shape, dtype, None, name=data.name)
    if not is_repeated:  # the serializer keeps the first, and warns
        _give_data(graph, tensor, data)


def add_variable(
    graph: Any, shape: Sequence[int], dtype: Any, start: stream.Payload, label: str
) -> None:
    """Adds a variable. `start` has its name and first value, and runtimes know it by `label`."""
    block = graph.currRegion.currBasicBlock
    tensor = block.addTensor(start.name, shape, dtype, variable=True, variable_name=label)
    _give_data(graph, tensor, start)


def takes_bytes() -> bool:
    """Whether `add_constant` gives what the installed serializer's own conversion gives."""
    values = np.arange(3, dtype=np.float32)
    ours, stock, dtype = _Stock(""), _Stock(""), tosa_serializer.DType.FP32
    add_constant(ours, [3], dtype, stream.Payload("probe", values.nbytes, lambda: [values]))
    stock.addConst([3], dtype, values, name="probe")
    return bool(ours.serialize() == stock.serialize())
