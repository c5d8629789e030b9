"""Adds initializers of any type to the main graph."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from lowerkit._weights.tensor import to_numpy
from lowerkit.onnx._editor.edits.scopes import FREE_INITIALIZERS, Namespace
from lowerkit.onnx._file import elements, protos


def declare_as_input(graph: GraphProto, tensor: TensorProto) -> None:
    graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims[:]))


def _as_array(values: Any, data_type: int, saturate: bool) -> NDArray[Any]:
    if data_type == TensorProto.STRING:
        items = np.array(values, object).reshape(-1)
        if not all(isinstance(item, str | bytes) for item in items):
            raise TypeError("the values of a string tensor must be str or bytes")
        return np.array([i.encode() if isinstance(i, str) else bytes(i) for i in items], object)
    dtype, torch = elements.numpy_type(data_type), sys.modules.get("torch")
    is_array = isinstance(values, np.ndarray) or (torch and isinstance(values, torch.Tensor))
    if saturate and dtype.name.startswith("float8_e") and "e8m0" not in dtype.name:
        # As onnx does for typed fields, except that an infinity stays one in a type that has it.
        wide = to_numpy(values, dtype=np.float64) if is_array else np.array(values, np.float64)
        limit = float(ml_dtypes.finfo(dtype).max)
        is_exact = np.isinf(wide) & (data_type == TensorProto.FLOAT8E5M2)
        return np.where(is_exact, wide, np.clip(wide, -limit, limit)).astype(dtype)
    if not is_array:
        return np.array(values, dtype)
    try:
        return to_numpy(values, dtype=dtype)
    except TypeError:  # ml_dtypes has no casts between some of its types
        return to_numpy(values, dtype=np.float32).astype(dtype)


def make_tensor(
    name: str, data_type: int, dims: Sequence[int], values: Any, raw: bool
) -> TensorProto:
    shape = [operator.index(extent) for extent in dims]
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} of {name!r} has a negative size")
    elements.numpy_type(data_type)
    tensor = TensorProto(name=name, data_type=data_type, dims=shape)
    if raw and isinstance(values, bytes | bytearray) and data_type != TensorProto.STRING:
        if len(values) != elements.raw_size(data_type, shape):
            raise ValueError(f"the {len(values):,} bytes of {name!r} do not fit its shape {shape}")
        tensor.raw_data = bytes(values)
        return tensor
    array = _as_array(values, data_type, saturate=not raw)
    if array.size != math.prod(shape):
        raise ValueError(f"the {array.size:,} values of {name!r} do not fit its shape {shape}")
    elements.store(array.reshape(-1), tensor)
    if not raw and data_type != TensorProto.STRING:
        elements.move_to_typed_field(tensor)
    return tensor


def _fits(info: ValueInfoProto, tensor: TensorProto) -> bool:
    declared, dims = info.type.tensor_type, tensor.dims[:]
    sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in declared.shape.dim]
    has_shape = not declared.HasField("shape") or (
        len(sizes) == len(dims) and all(s in (None, n) for s, n in zip(sizes, dims, strict=True))
    )
    return has_shape and bool(declared.elem_type == tensor.data_type)


def _names_in(entry: Any) -> list[str]:
    if not isinstance(entry, NodeProto):
        return [entry.values.name if isinstance(entry, SparseTensorProto) else entry.name]
    names: list[str] = entry.output[:]
    for graph in protos.graphs_in(entry.attribute):
        names += (name for node in protos.nodes_under(graph) for name in node.output)
    return names


class _Index:
    """The entries of one list by name. Callers edit the list too, so each lookup catches up."""

    def __init__(self) -> None:
        self._entries: dict[str, Any] = {}
        self._count = 0
        self._last: Any = None

    def find(self, entries: Any, name: str) -> Any:
        has_only_grown = 0 < self._count <= len(entries) and entries[self._count - 1] is self._last
        found = self._entries.get(name)
        if not has_only_grown or (found is not None and name not in _names_in(found)):
            self._entries, self._count = {}, 0
        if self._count < len(entries):
            new = entries[self._count :]
            self._entries |= {known: entry for entry in new for known in _names_in(entry)}
            self._count, self._last = len(entries), new[-1]
        return self._entries.get(name)


class Adder:
    """Remembers the graph's names, so that adding many initializers takes linear time."""

    def __init__(self) -> None:
        fields = ("node", "initializer", "sparse_initializer", "input", "value_info")
        self._indexes = {field: _Index() for field in fields}

    def add(self, model: ModelProto, tensor: TensorProto) -> None:
        graph, name = model.graph, tensor.name
        if not name:
            raise ValueError("an initializer needs a name")
        node, dense, sparse, as_input, info = (
            index.find(getattr(graph, field), name) for field, index in self._indexes.items()
        )
        space = Namespace(model) if node else None
        if dense or sparse or (space and space.root.definitions.get(name)):
            raise ValueError(f"cannot add {name!r}: the graph already has a value of that name")
        if as_input and not _fits(as_input, tensor):
            raise ValueError(f"cannot add {name!r}: that input has another type or shape")
        if space:  # a subgraph computes a value of this name
            space.root.widened.add(name)
            space.commit()
        if info and not _fits(info, tensor):
            info.type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, tensor.dims[:]))
        protos.append_copy(graph.initializer, tensor)
        if model.ir_version < FREE_INITIALIZERS and not as_input:
            declare_as_input(graph, tensor)
