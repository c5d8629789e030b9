"""A tensor's data, whether it is in the message or was left on disk.

A tensor that was left on disk looks external, with a location that is a ticket: it names the load,
the weight, and the casts and the permutation that are still to be applied. The ticket survives any
copy of the message, and the checker takes a leading '#' to mean data that is held elsewhere.
"""

import contextlib
import functools
import itertools
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from lowerkit._weights import stream, workspace
from lowerkit.onnx._editor.storage import permute
from lowerkit.onnx._editor.storage.casts import Cast
from lowerkit.onnx._editor.storage.sources import SourceFile
from lowerkit.onnx._file import elements, protos

# Smaller tensors are loaded, and are not moved to a data file: shape inference reads them.
SMALLEST_WEIGHT = 1024

RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT_FIELDS = (
    TensorProto.INT32_DATA_FIELD_NUMBER,
    TensorProto.INT64_DATA_FIELD_NUMBER,
    TensorProto.UINT64_DATA_FIELD_NUMBER,
)
_VARINT_CHUNK = 1 << 19
_TICKET = "#lowerkit-"


class Weight(NamedTuple):
    file: SourceFile
    offset: int
    size: int
    data_type: int
    dims: tuple[int, ...]
    field: int = RAW_DATA
    location: str | None = None  # None in the model's own file
    states_default_location: bool = False


class Origin:
    """The files and weights of one loaded model. Its tickets are good as long as it lives."""

    def __init__(self, file: SourceFile, file_format: str) -> None:
        self.file = file
        self.format = file_format
        self.data_files: dict[str, SourceFile] = {}
        self.weights: list[Weight] = []
        self.digest = b""
        self._key = _TICKET + os.urandom(8).hex()
        _origins[self._key] = self

    def issue(self, weight: Weight) -> str:
        self.weights.append(weight)
        return f"{self._key}/{len(self.weights) - 1}"

    def files(self) -> list[SourceFile]:
        return [self.file, *self.data_files.values()]


_origins: weakref.WeakValueDictionary[str, Origin] = weakref.WeakValueDictionary()


def location_entry(tensor: TensorProto) -> Any:
    """The tensor's `location` entry, or None. Of several the last counts, as in onnx."""
    return next((entry for entry in tensor.external_data[::-1] if entry.key == "location"), None)


def _location(tensor: TensorProto) -> str:
    return getattr(location_entry(tensor), "value", "")


def is_ticket(location: object) -> bool:
    return isinstance(location, str) and location.startswith(_TICKET)


def origin_of(model: ModelProto) -> Origin | None:
    """The load that the model's first weight on disk came from."""
    if not _origins or not isinstance(model, ModelProto):
        return None
    others = (tensor for tensor, _ in protos.all_tensors(model))
    with contextlib.suppress(ValueError):  # too deep, which is for an edit or a save to say
        for tensor in itertools.chain(model.graph.initializer, others):
            if is_external(tensor) and is_ticket(location := _location(tensor)):
                return _origins.get(location.partition("/")[0])
    return None


def permuted_ticket(ticket: str, perm: Sequence[int]) -> str:
    key, index, *earlier = ticket.split("/")
    axes = [int(earlier[axis]) for axis in perm] if earlier else list(perm)
    return "/".join([key, index, *map(str, [] if axes == sorted(axes) else axes)])


def is_external(tensor: TensorProto) -> bool:
    """Whether the data is in a file. It is not if a caller has since put data in the message."""
    return bool(
        tensor.data_location == TensorProto.EXTERNAL
        and not tensor.HasField("raw_data")
        and not any(getattr(tensor, field) for field in elements.TYPED_FIELDS)
    )


def is_readable(tensor: TensorProto) -> bool:
    return not is_external(tensor) or is_ticket(_location(tensor))


def _decoded_varints(weight: Weight, descriptor: int) -> Iterator[bytes]:
    rest = b""
    for start in range(0, weight.size, _VARINT_CHUNK):
        size = min(_VARINT_CHUNK, weight.size - start)
        data = stream.join([rest, stream.FileRange(descriptor, weight.offset + start, size)])
        whole = data.rstrip(bytes(range(0x80, 0x100)))
        rest = data[len(whole) :][:11]
        length = bytes(len(whole) >> shift & 0x7F | (shift < 21) << 7 for shift in (0, 7, 14, 21))
        chunk = TensorProto(data_type=weight.data_type)
        chunk.MergeFromString(bytes([weight.field << 3 | 2]) + length + whole)
        yield elements.typed_entries(chunk)


def _as_array(segment: Any, data_type: int) -> NDArray[Any]:
    array = np.frombuffer(segment, np.uint8) if isinstance(segment, bytes) else segment
    return array.view(elements.numpy_type(data_type))


def _misfit(name: str, dims: Sequence[int]) -> ValueError:
    return ValueError(f"the data of {name!r} does not fit its shape {list(dims)}")


class Stored(NamedTuple):
    """A weight on disk, and the permutation and casts that are still to be applied to it."""

    weight: Weight
    perm: tuple[int, ...] = ()
    casts: tuple[Cast, ...] = ()

    @property
    def is_changed(self) -> bool:
        return bool(self.perm or self.casts)

    @property
    def data_type(self) -> int:
        return self.casts[-1].data_type if self.casts else self.weight.data_type

    @property
    def fits_its_shape(self) -> bool:
        weight = self.weight
        size = elements.raw_size(weight.data_type, weight.dims)
        return size == weight.size or (bool(size) and weight.field in _VARINT_FIELDS)

    def segments(self) -> Iterator[stream.Segment]:
        """The raw_data of the result, in pieces that each hold whole elements."""
        for segment in self._permuted():
            if self.casts:
                array = _as_array(segment, self.weight.data_type)
                yield functools.reduce(lambda array, cast: cast.apply(array), self.casts, array)
            else:
                yield segment

    def _permuted(self) -> Iterator[stream.Segment]:
        weight, offset = self.weight, self.weight.offset
        with contextlib.ExitStack() as stack:
            descriptor = stack.enter_context(weight.file.opened())
            if weight.field in _VARINT_FIELDS:
                entries = _decoded_varints(weight, descriptor)
                decoded = elements.entries_as_raw(entries, weight.data_type)
                if not self.perm:
                    yield from decoded
                    return
                size = elements.raw_size(weight.data_type, weight.dims) or 0
                descriptor, offset = stack.enter_context(workspace.scratch_file(size)).fileno(), 0
                stream.write(descriptor, decoded)
            tensor = permute.FileTensor(descriptor, offset, weight.data_type, weight.dims)
            yield from permute.permuted(tensor, self.perm) if self.perm else tensor.pieces()

    def as_raw(self, name: str) -> stream.Payload:
        weight = self.weight
        if not self.is_changed and weight.field not in _VARINT_FIELDS:
            return weight.file.part(weight.offset, weight.size)
        if not self.fits_its_shape:
            raise _misfit(name, weight.dims)
        return stream.Payload(
            name, elements.raw_size(self.data_type, weight.dims) or 0, self.segments
        )


def on_disk(tensor: TensorProto) -> Stored | None:
    if not is_external(tensor):
        return None
    location = _location(tensor)
    if not is_ticket(location):
        raise ValueError(
            f"the data of {tensor.name!r} is in {location!r}, in a folder that is not known; "
            "open the model with DynamoOnnxHelper.load"
        )
    key, steps, *axes = location.split("/")
    if (origin := _origins.get(key)) is None:
        raise ValueError(f"the data of {tensor.name!r} belongs to a helper that no longer exists")
    index, *casts = steps.split(":")
    weight, dims = origin.weights[int(index)], tuple(tensor.dims[:])
    stored = Stored(weight, tuple(map(int, axes)), tuple(map(Cast.parse, casts)))
    if tensor.data_type != stored.data_type or (
        dims != weight.dims and math.prod(dims) != math.prod(weight.dims)
    ):
        raise ValueError(
            f"the type or size of {tensor.name!r} was changed while its data was on disk; "
            "call load_weights() before such an edit"
        )
    return stored


def can_permute(tensor: TensorProto) -> bool:
    """Whether the data can be read, fits the shape, and was not reshaped while on disk."""
    dims = tensor.dims[:]
    if not is_readable(tensor) or tensor.HasField("segment"):
        return False
    if tensor.data_type == TensorProto.STRING:
        return len(dims) <= 32 and len(tensor.string_data) == math.prod(dims)
    size = elements.raw_size(tensor.data_type, dims)
    if (stored := on_disk(tensor)) is None:
        return size is not None and len(raw_bytes(tensor)) == size
    old = stored.weight.dims
    is_in_shape = dims == [old[axis] for axis in stored.perm or range(len(old))]
    return bool(size) and stored.fits_its_shape and is_in_shape


def check_data(tensor: TensorProto) -> None:
    """Raises a ValueError unless the data can be read, and fits the shape."""
    if stored := on_disk(tensor):
        fits = stored.fits_its_shape
    elif tensor.HasField("raw_data"):
        fits = len(tensor.raw_data) == elements.raw_size(tensor.data_type, tensor.dims[:])
    else:
        entries = getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))
        fits = len(entries) == protos.element_count(tensor)
    if not fits:
        raise _misfit(tensor.name, tensor.dims[:])


def raw_bytes(tensor: TensorProto) -> bytes:
    if stored := on_disk(tensor):
        return stream.join([stored.as_raw(tensor.name)])
    return bytes(tensor.raw_data) if tensor.HasField("raw_data") else elements.typed_as_raw(tensor)


def to_array(tensor: TensorProto) -> NDArray[Any]:
    if tensor.data_type == TensorProto.STRING:
        return np.array(tensor.string_data[:], object).reshape(tensor.dims[:])
    return elements.from_raw(raw_bytes(tensor), tensor)


def pieces_of(tensor: TensorProto) -> Iterator[NDArray[Any]]:
    """All elements of a tensor of whole bytes, in any order and a few at a time."""
    if stored := on_disk(tensor):
        segments = stored._replace(perm=()).segments()
        yield from (_as_array(segment, tensor.data_type) for segment in segments)
    else:
        yield _as_array(raw_bytes(tensor), tensor.data_type)


def cast_tensor(tensor: TensorProto, cast: Cast) -> None:
    """A weight that is on disk is only marked now, and is cast as it is written."""
    if is_external(tensor):
        entry = location_entry(tensor)
        key, steps, *axes = entry.value.split("/")
        entry.value, tensor.data_type = "/".join([key, f"{steps}:{cast}", *axes]), cast.data_type
        return
    array = cast.apply(_as_array(raw_bytes(tensor), tensor.data_type))
    tensor.data_type = cast.data_type
    elements.store(array, tensor)
    mark_embedded(tensor, None)


def mark_embedded(tensor: TensorProto, stored: Stored | None) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    if stored and stored.weight.states_default_location:
        tensor.data_location = TensorProto.DEFAULT


def load_tensor(tensor: TensorProto) -> None:
    if is_readable(tensor) and (stored := on_disk(tensor)):
        tensor.raw_data = raw_bytes(tensor)
        mark_embedded(tensor, stored)
    elif tensor.data_location == TensorProto.EXTERNAL and is_ticket(_location(tensor)):
        # A caller has put other data in.
        mark_embedded(tensor, None)


def load_all(model: ModelProto) -> None:
    for tensor, _ in protos.all_tensors(model):
        load_tensor(tensor)
