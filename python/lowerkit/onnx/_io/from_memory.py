"""Makes the outline of a caller's ModelProto, which it only reads."""

import functools
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError, EncodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from lowerkit.onnx._file import elements, protos
from lowerkit.onnx._file.skeleton import LARGEST_MODEL
from lowerkit.onnx._io import outline
from lowerkit.onnx._io.outline import FLOAT_DATA, RAW_DATA, LeftToStockError, NoGainError, Weight

# What we spend on each node, as the bytes of weights that stock copies in that time.
BYTES_PER_NODE = 2048

# The fields that lead to weights. Any other is copied whole, which is only slower.
_LEADS = {
    ModelProto: ("graph", "functions"),
    FunctionProto: ("node",),
    GraphProto: ("node", "initializer"),
    NodeProto: ("attribute",),
    AttributeProto: ("t", "g"),
}
_HOLDERS = frozenset(["Constant", "If", "Loop", "Scan", "SequenceMap"])
_DEEPEST_MESSAGE = 3 * protos.DEEPEST_NESTING

# The way to the weights below a message: by field, and then by index, which is 0 if it is single.
# A tensor has the one field that holds its numbers.
_Routes: TypeAlias = "dict[str, dict[int, _Routes]]"


def promised_size(tensor: TensorProto) -> int:
    """The bytes that its shape and type call for. Only a copy of raw_data tells its true length."""
    return elements.raw_size(tensor.data_type, tensor.dims[:]) or 0


class _Survey:
    def __init__(self) -> None:
        self.nodes = self.weight_bytes = 0

    def _of_tensor(self, tensor: TensorProto) -> _Routes:
        is_raw = tensor.HasField("raw_data")
        size = promised_size(tensor) if is_raw else 4 * len(tensor.float_data)
        if not outline.SMALLEST_WEIGHT <= size <= LARGEST_MODEL or UnknownFieldSet(tensor):
            return {}
        self.weight_bytes += size
        return {"raw_data" if is_raw else "float_data": {}}

    def routes(self, message: Any, depth: int = 0) -> _Routes:
        if type(message) is TensorProto:
            return self._of_tensor(message)
        if depth > _DEEPEST_MESSAGE:
            raise LeftToStockError("its subgraphs are nested too deeply")
        found: _Routes = {}
        for name in _LEADS[type(message)]:
            value = getattr(message, name)
            if name == "node":
                self.nodes += len(value)
                entries = [(at, node) for at, node in enumerate(value) if node.op_type in _HOLDERS]
            elif hasattr(value, "extend"):
                entries = list(enumerate(value[:]))
            else:
                entries = [(0, value)] if message.HasField(name) else []
            if below := {at: r for at, entry in entries if (r := self.routes(entry, depth + 1))}:
                found[name] = below
        # Protobuf has no way to copy only the fields that it does not know.
        if found and UnknownFieldSet(message):
            raise LeftToStockError("the model has fields that this release of onnx does not know")
        return found


def _float_data(source: TensorProto) -> bytes:
    """Cut from the tensor's bytes, since a Python float would change the bits of some NaNs."""
    lead = TensorProto()
    _copy_fields(source, lead, skipped=_names_from(FLOAT_DATA))
    size = 4 * len(source.float_data)
    start = lead.ByteSize() + len(outline.field_header(FLOAT_DATA, size))
    return bytes(source.SerializeToString()[start : start + size])


@functools.cache
def _names_from(number: int) -> frozenset[str]:
    return frozenset(f.name for f in TensorProto.DESCRIPTOR.fields if f.number >= number)


def _weight(source: TensorProto, copy: TensorProto, routes: _Routes) -> Weight:
    if "raw_data" in routes:
        size = functools.cache(lambda: len(source.raw_data))
        return Weight(copy, RAW_DATA, size, lambda: source.raw_data)
    return Weight(copy, FLOAT_DATA, lambda: 4 * len(source.float_data), lambda: _float_data(source))


def _copy_fields(source: Any, copy: Any, skipped: Any) -> None:
    for field in source.DESCRIPTOR.fields:
        if (name := field.name) in skipped:
            continue
        if hasattr(value := getattr(source, name), "extend"):
            if value:
                getattr(copy, name).extend(value[:])
        elif source.HasField(name):
            if field.message_type:
                getattr(copy, name).SetInParent()
                getattr(copy, name).CopyFrom(value)
            else:
                setattr(copy, name, value)


def _copy(source: Any, copy: Any, routes: _Routes, weights: list[Weight]) -> None:
    copy.SetInParent()
    _copy_fields(source, copy, skipped=routes)
    if type(source) is TensorProto:
        weights.append(_weight(source, copy, routes))
        return
    for name, below in routes.items():
        old, new = getattr(source, name), getattr(copy, name)
        if not hasattr(old, "extend"):
            _copy(old, new, below[0], weights)
            continue
        for at, entry in enumerate(old):
            if at in below:
                _copy(entry, new.add(), below[at], weights)
            else:
                new.add().CopyFrom(entry)


def _worthwhile_routes(model: ModelProto) -> _Routes:
    survey = _Survey()
    routes = survey.routes(model)
    least = max(outline.SMALLEST_MODEL, survey.nodes * BYTES_PER_NODE)
    return routes if survey.weight_bytes >= least else {}


def has_few_weights(model: ModelProto) -> bool:
    try:
        return not _worthwhile_routes(model)
    except LeftToStockError:
        return False


def outline_of(model: object) -> outline.Outline:
    if type(model) is not ModelProto:
        raise NoGainError("the model is not a ModelProto")
    if not (routes := _worthwhile_routes(model)):
        raise NoGainError
    found = outline.Outline(ModelProto(), [])
    try:
        _copy(model, found.skeleton, routes, found.weights)
    except (ValueError, DecodeError, EncodeError):  # such as a name that is not UTF-8
        raise LeftToStockError("protobuf cannot copy a part of the model") from None
    return found


def byte_size(model: object) -> int:
    if (size := outline_of(model).size()) > LARGEST_MODEL:
        raise LeftToStockError(outline.TOO_LARGE)
    return size
