"""Turns Constant nodes into initializers."""

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from lowerkit.onnx._editor.edits import initializers
from lowerkit.onnx._editor.edits.scopes import Namespace, Scope
from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._file import elements, protos

# A sparse initializer has another type than a sparse Constant's result, so those are made dense.
# This is how much one edit may spend on that.
MOST_DENSE_BYTES = 16 << 20

# For each plain form of Constant: the attribute's field, and the tensor's type and field.
_PLAIN_FORMS = {
    "value_float": ("f", TensorProto.FLOAT, "float_data"),
    "value_floats": ("floats", TensorProto.FLOAT, "float_data"),
    "value_int": ("i", TensorProto.INT64, "int64_data"),
    "value_ints": ("ints", TensorProto.INT64, "int64_data"),
    "value_string": ("s", TensorProto.STRING, "string_data"),
    "value_strings": ("strings", TensorProto.STRING, "string_data"),
}


def dense_value(form: str, attribute: AttributeProto) -> TensorProto | None:
    """The value of a Constant whose attribute is named `form`, unless it is sparse or unknown."""
    if attribute.ref_attr_name:
        return None
    if form not in _PLAIN_FORMS:
        return attribute.t if form == "value" and attribute.HasField("t") else None
    source, data_type, field = _PLAIN_FORMS[form]
    value, is_list = getattr(attribute, source), form.endswith("s")
    content = {field: value if is_list else [value]}
    return TensorProto(data_type=data_type, dims=[len(value)] if is_list else [], **content)


def _densified(sparse: SparseTensorProto, name: str) -> TensorProto:
    dims, values = sparse.dims[:], weights.to_array(sparse.values)
    dense = np.full(dims, b"", object) if values.dtype == object else np.zeros(dims, values.dtype)
    try:
        if values.size:
            indices = weights.to_array(sparse.indices)
            shape = dims if indices.ndim == 2 else [dense.size]
            spots = np.ravel_multi_index(tuple(indices.reshape(values.size, -1).T), shape)
            dense.reshape(-1)[spots] = values
    except (TypeError, ValueError):
        raise ValueError(f"the indices of the sparse Constant {name!r} do not fit it") from None
    tensor = TensorProto(data_type=sparse.values.data_type, dims=dims)
    elements.store(dense, tensor)
    return tensor


def _chosen(space: Namespace, min_size: int) -> list[tuple[Scope, NodeProto, str, TensorProto]]:
    chosen, room = [], MOST_DENSE_BYTES
    for scope in space.scopes:
        for node in scope.nodes:
            if node.op_type != "Constant" or node.domain not in protos.STANDARD_DOMAINS:
                continue
            attributes, names = node.attribute[:], node.output[:]
            if len(attributes) != 1 or len(names) != 1 or not names[0]:
                continue
            form = attributes[0].name
            if (tensor := dense_value(form, attributes[0])) is not None:
                if protos.element_count(tensor) >= min_size:
                    chosen.append((scope, node, names[0], tensor))
            elif form == "sparse_value":
                sparse = attributes[0].sparse_tensor
                count = protos.element_count(sparse)
                size = count * elements.numpy_type(sparse.values.data_type).itemsize
                is_readable = all(map(weights.is_readable, (sparse.values, sparse.indices)))
                if count >= min_size and size <= room and is_readable:
                    room -= size
                    chosen.append((scope, node, names[0], _densified(sparse, names[0])))
    return chosen


def _store_raw(tensor: TensorProto) -> None:
    """Moves the data from a typed field to raw_data, as onnxruntime's helper does."""
    if tensor.HasField("raw_data") or weights.is_external(tensor):
        return
    if (size := elements.raw_size(tensor.data_type, tensor.dims[:])) is not None:
        raw = elements.typed_as_raw(tensor)
        if len(raw) == size:
            for field in elements.TYPED_FIELDS:
                tensor.ClearField(field)
            tensor.raw_data = raw


def convert_constants(model: ModelProto, min_size: int) -> int:
    """Converts the Constants of at least `min_size` elements, and returns their number.

    Those in a function's body stay, since a function cannot have initializers.
    """
    space = Namespace(model)
    chosen = _chosen(space, min_size)
    for scope, _, name, _ in chosen:
        # Before IR 4 an initializer is an input too, and a subgraph cannot take more inputs. So the
        # main graph gets it, under a name that is free everywhere.
        if space.lists_initializers and scope.parent and name not in scope.outputs:
            scope.move_aside(name)
        scope.widened.add(name)
    space.commit()
    for scope, node, name, value in chosen:
        home = space.root if space.lists_initializers else scope
        tensor = protos.append_copy(home.body.initializer, value)
        tensor.name = scope.new_names.get(name, name)
        _store_raw(tensor)
        if home is not scope and name in scope.outputs:
            result, tensor.name = tensor.name, space.names.fresh(name)
            scope.make_identity(node, tensor.name, result)
        else:
            scope.dropped.append(node)
        if space.lists_initializers:
            initializers.declare_as_input(model.graph, tensor)
    space.drop_nodes()
    return len(chosen)
