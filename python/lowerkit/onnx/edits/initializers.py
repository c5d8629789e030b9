"""Adds initializers of any type to the main graph."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper

from lowerkit.onnx import elements, protos
from lowerkit.onnx.edits.scopes import FREE_INITIALIZERS, Namespace
from lowerkit.tensor import to_numpy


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


def _check_declared_type(info: Any, tensor: TensorProto) -> None:
    declared, dims = info.type.tensor_type, tensor.dims[:]
    sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in declared.shape.dim]
    fits = not declared.HasField("shape") or (
        len(sizes) == len(dims) and all(s in (None, n) for s, n in zip(sizes, dims, strict=True))
    )
    if declared.elem_type != tensor.data_type or not fits:
        raise ValueError(f"cannot add {tensor.name!r}: that input has another type or shape")


def _names_in(entry: Any) -> list[str]:
    if hasattr(entry, "name") and not hasattr(entry, "op_type"):
        return [entry.name]
    if not hasattr(entry, "op_type"):
        return [entry.values.name]
    names: list[str] = entry.output[:]
    for graph in protos.graphs_in(entry.attribute):
        names += (name for node in protos.nodes_under(graph) for name in node.output)
    return names


class Adder:
    """Remembers the graph's names, so that adding many initializers takes linear time."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        # For each list of the graph, its length and its last entry when it was last looked at.
        self._seen: dict[str, tuple[int, Any]] = {}

    def _may_be_taken(self, graph: GraphProto, name: str) -> bool:
        for field in ("node", "input", "initializer", "sparse_initializer", "value_info"):
            entries = getattr(graph, field)
            count, last = self._seen.get(field, (0, None))
            has_only_grown = 0 < count <= len(entries) and entries[count - 1] is last
            for entry in entries[count if has_only_grown else 0 :]:
                self._names.update(_names_in(entry))
            if entries:
                self._seen[field] = len(entries), entries[-1]
        return name in self._names

    def add(self, model: ModelProto, tensor: TensorProto) -> None:
        graph, name, is_input = model.graph, tensor.name, False
        if not name:
            raise ValueError("an initializer needs a name")
        if self._may_be_taken(graph, name):
            space = Namespace(model)
            if space.root.definitions.get(name) is not None:
                raise ValueError(f"cannot add {name!r}: the graph already has a value of that name")
            if is_input := name in space.root.inputs:
                _check_declared_type(graph.input[space.root.inputs[name]], tensor)
            space.root.widened.add(name)
            space.commit()
            protos.remove_all(graph.value_info, [i for i in graph.value_info if i.name == name])
        graph.initializer.add().CopyFrom(tensor)
        if model.ir_version < FREE_INITIALIZERS and not is_input:
            declare_as_input(graph, tensor)
