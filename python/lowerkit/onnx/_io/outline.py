"""A model apart from its large weights, whether it is in memory or in a file."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, TensorProto

from lowerkit._weights import stream
from lowerkit.onnx._file.skeleton import Stubs

# Below these sizes, stock copies the bytes sooner than we can step around them.
SMALLEST_WEIGHT = 16 << 10
SMALLEST_MODEL = 1 << 20

RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
FLOAT_DATA = TensorProto.FLOAT_DATA_FIELD_NUMBER
TOO_LARGE = "the model takes over 2 GiB"


class LeftToStockError(Exception):
    """Stock is to make this call. Nothing has been changed."""


class NoGainError(LeftToStockError):
    """As usual for such a call, so that it is no news to the user."""

    def __init__(self, reason: str = "the model has few large weights") -> None:
        super().__init__(reason)


class DoneByStockError(LeftToStockError):
    """The call is over and has succeeded, but stock had to do the work."""


def field_header(number: int, size: int) -> bytes:
    """What stands before `size` bytes of a tensor's field on the wire."""
    header = [number << 3 | 2]
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


class Weight(NamedTuple):
    """The content of one field of a tensor, as it is on the wire."""

    tensor: TensorProto  # in the skeleton, where it lacks that field
    field: int
    size: Callable[[], int]
    read: Callable[[], bytes]
    file_range: stream.FileRange | None = None

    def put_into(self, tensor: TensorProto) -> int:
        """Returns the size."""
        content = self.read()
        if self.field == RAW_DATA:
            tensor.raw_data = content
        else:
            tensor.MergeFromString(field_header(self.field, len(content)) + content)
        return len(content)

    def payload(self) -> stream.Payload:
        return stream.Payload(
            self.tensor.name, self.size(), lambda: [self.file_range or self.read()]
        )


class Outline(NamedTuple):
    skeleton: ModelProto
    weights: list[Weight]

    def size(self) -> int:
        """The length of the whole model's bytes. It leaves the skeleton as it was."""
        size = stream.size_of(self.parts([weight.payload() for weight in self.weights]))
        for weight in self.weights:
            weight.tensor.ClearField("raw_data")
        return size

    def mark(self, payloads: list[stream.Payload]) -> Stubs:
        """Gives each weight's tensor a stub for its payload."""
        stubs = Stubs()
        for weight, payload in zip(self.weights, payloads, strict=True):
            weight.tensor.raw_data = stubs.add(payload, field=weight.field)
        return stubs

    def parts(self, payloads: list[stream.Payload]) -> list[stream.Part]:
        """The bytes that protobuf would make of the whole model."""
        return self.mark(payloads).embed(self.skeleton.SerializeToString())

    def keep_apart(self, wanted: Callable[[Weight], bool]) -> "Outline":
        """Puts all other weights back into the skeleton."""
        apart = []
        for weight in self.weights:
            apart.append(weight) if wanted(weight) else weight.put_into(weight.tensor)
        return Outline(self.skeleton, apart)


def bodies(model: ModelProto) -> Iterator[tuple[Any, list[Any]]]:
    """Each graph and function with its nodes' attributes, whatever their `type` claims."""
    pending = [model.graph, *model.functions]
    pending += (g for each in model.training_info for g in (each.initialization, each.algorithm))
    for body in pending:
        attributes = [each for node in body.node for each in node.attribute[:]]
        if isinstance(body, FunctionProto):
            attributes += body.attribute_proto
        yield body, attributes
        for attribute in attributes:
            if attribute.HasField("g"):
                pending.append(attribute.g)
            pending += attribute.graphs[:]


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """All but the parts of sparse ones. The main graph's initializers cost no walk."""
    yield from (main := model.graph).initializer
    for body, attributes in bodies(model):
        if isinstance(body, GraphProto) and body is not main:
            yield from body.initializer
        for attribute in attributes:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors[:]


def stubs_in(model: ModelProto, marker: bytes, count: int) -> Iterator[tuple[TensorProto, bytes]]:
    """Takes the stubs out of their tensors, and gives what follows the marker in each."""
    for tensor in tensors(model) if count else ():
        if (content := tensor.raw_data).startswith(marker):
            tensor.ClearField("raw_data")
            yield tensor, content[len(marker) :]
            if not (count := count - 1):
                return
    if count:
        raise LeftToStockError("a weight is in a place that lowerkit does not know")
