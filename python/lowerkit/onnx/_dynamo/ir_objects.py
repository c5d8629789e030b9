"""Makes onnx_ir's objects by filling their slots, for parts that stock has checked once already.

The constructors check each argument against runtime protocols, which costs many times the object.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import _core, _graph_containers, _metadata

from lowerkit import _C
from lowerkit._tracing.unrepeatable import UnrepeatableError

Attr, Node, Shape, Tensor, TensorType, Value = (
    ir.Attr, ir.Node, ir.Shape, ir.Tensor, ir.TensorType, ir.Value
)  # fmt: skip
_Attributes, _Store, _Usage = _graph_containers.Attributes, _metadata.MetadataStore, _core.Usage
_new, _new_tuple = object.__new__, tuple.__new__

_KIND = ir.AttributeType
_IMMUTABLE = {_KIND.INT, _KIND.INTS, _KIND.FLOAT, _KIND.FLOATS, _KIND.STRING, _KIND.STRINGS}
GRAPH_KINDS = frozenset([_KIND.GRAPH, _KIND.GRAPHS])
_MOST_ELEMENTS = 1024

HOST = _C.ir_host(
    {kind.__name__: kind for kind in (Attr, Node, Shape, Tensor, TensorType, Value, ir.SymbolicDim)}
    | {"ndarray": np.ndarray, "annotation_key": ir.serde._QUANT_PARAMETER_TENSOR_NAMES_FIELD}
)
value_key = functools.partial(_C.ir_value_key, HOST)


def new_shape(dims: Sequence[Any], is_frozen: bool = False) -> Any:
    shape = _new(Shape)
    shape._dims, shape._denotations, shape._frozen = [*dims], [None] * len(dims), is_frozen
    return shape


def new_type(dtype: Any) -> Any:
    made = _new(TensorType)
    made._dtype, made.denotation = dtype, None
    return made


def new_tensor(array: Any, dtype: Any, name: str | None) -> Any:
    tensor = _new(Tensor)
    tensor._raw, tensor._dtype, tensor._name = array, dtype, name
    tensor._shape = new_shape(array.shape, True)
    tensor._doc_string = tensor._metadata = tensor._metadata_props = None
    return tensor


def new_value(kind: Any, name: str | None, shape: Any, type_: Any) -> Any:
    value = _new(kind)
    value._name, value._shape, value._type, value._uses = name, shape, type_, {}
    value._producer = value._index = value._const_value = value._graph = None
    value._metadata = value._metadata_props = value.doc_string = None
    value._is_graph_input = value._is_graph_output = value._is_initializer = False
    return value


def new_meta(entries: dict[str, Any]) -> Any:
    store = _new(_Store)
    store.data, store._invalid_keys = entries, set()
    return store


def has_subgraph(node: Any) -> bool:
    for attribute in node._attributes.data.values():  # noqa: SIM110 - faster than a generator
        if attribute._type in GRAPH_KINDS:
            return True
    return False


def _require(holds: object, what: str) -> None:
    if not holds:
        raise UnrepeatableError(f"the result has {what}")


def shape_parts(shape: Any) -> tuple[Sequence[Any], bool] | None:
    """What `new_shape` makes an equal shape from."""
    if shape is None:
        return None
    _require(type(shape) is Shape and set(shape._denotations) <= {None}, "a denoted shape")
    return tuple(shape._dims), shape._frozen


def dtype_of(type_: Any) -> Any:
    """What `new_type` makes an equal type from."""
    if type_ is None:
        return None
    _require(type(type_) is TensorType and type_.denotation is None, "a type other than a tensor's")
    return type_._dtype


def array_of(tensor: Any) -> Any:
    """What `new_tensor` makes an equal tensor from. It is a copy, so the model may change."""
    array = tensor._raw if type(tensor) is Tensor else None
    _require(
        type(array) is np.ndarray
        and array.size <= _MOST_ELEMENTS
        and array.flags.c_contiguous  # the order of a sum over it follows its layout
        and tensor._shape._dims == [*array.shape]
        and not (tensor._doc_string or tensor._metadata or tensor._metadata_props),
        "a tensor other than a small array",
    )
    return tensor._raw.copy()


def _attribute_parts(key: str, attribute: Any) -> tuple[Any, ...]:
    kind, value = attribute._type, attribute._value
    is_plain = type(attribute) is Attr and not (attribute._ref_attr_name or attribute._metadata)
    is_tensor = kind == _KIND.TENSOR
    _require(is_plain and (is_tensor or kind in _IMMUTABLE), "a graph, or a rare attribute")
    tensor = (array_of(value), value._dtype, value._name) if is_tensor else None
    return key, attribute._name, kind, None if is_tensor else value, tensor, attribute.doc_string


def _output_parts(value: Any) -> tuple[Any, ...]:
    extras = value._const_value, value._graph, value.doc_string
    is_plain = all(extra is None for extra in extras) and vars(value).keys() <= {"_opset"}
    _require(is_plain and not (value._metadata or value._metadata_props), "an annotated value")
    opset = vars(value).get("_opset")
    return type(value), value._name, shape_parts(value._shape), dtype_of(value._type), opset


class Recipe:
    """Makes copies of some nodes that are in no graph yet, on other inputs.

    Values are numbered: first the inputs, then None and the values that every copy shares, and
    then the nodes' outputs.
    """

    def __init__(self, nodes: Iterable[Any], inputs: Sequence[Any], shared: Sequence[Any]) -> None:
        self._shared = [None, *shared]
        self._numbers: dict[int, int] = {}
        for number, value in enumerate([*inputs, *self._shared]):
            self._numbers.setdefault(id(value), number)
        count, self._steps = len(inputs) + len(self._shared), []
        for node in nodes:
            is_plain = type(node) is Node and node._graph is None and not node._metadata
            _require(is_plain and not node.device_configurations, "an annotated node")
            self._steps.append(
                (
                    (node._domain, node._op_type, node._overload, node._version),
                    (node._name, node.doc_string, dict(node._metadata_props or ())),
                    self.numbers_of(node._inputs),
                    [_attribute_parts(*item) for item in node._attributes.data.items()],
                    [_output_parts(value) for value in node._outputs],
                )
            )
            self._numbers.update({id(v): count + i for i, v in enumerate(node._outputs)})
            count += len(node._outputs)

    def numbers_of(self, values: Sequence[Any]) -> list[int]:
        """Holds only while the recorded nodes are alive."""
        _require(all(id(value) in self._numbers for value in values), "a value from elsewhere")
        return [self._numbers[id(value)] for value in values]

    def make(self, values: list[Any], nodes: list[Any]) -> None:
        """Appends the copies to `nodes`. `values` has the inputs, and gets the other values."""
        values += self._shared
        for operator, labels, sources, attributes, outputs in self._steps:
            node = _new(Node)
            node._domain, node._op_type, node._overload, node._version = operator
            node._name, node.doc_string, props = labels
            node._metadata_props = props.copy()
            node._metadata = node._graph = None
            node.device_configurations = ()
            node._inputs = inputs = tuple(map(values.__getitem__, sources)) if sources else ()
            index = 0
            for value in inputs:
                if value is not None:
                    value._uses[_new_tuple(_Usage, (node, index))] = None
                index += 1  # noqa: SIM113 - faster than enumerate for a few inputs
            node._attributes = holder = _new(_Attributes)
            holder._owner = node
            holder.data = entries = {}
            for key, name, kind, content, tensor, doc_string in attributes:
                entries[key] = attribute = _new(Attr)
                attribute._name, attribute._type, attribute.doc_string = name, kind, doc_string
                attribute._ref_attr_name = attribute._metadata = None
                if tensor is not None:
                    content = new_tensor(tensor[0].copy(), tensor[1], tensor[2])
                attribute._value = content
            first = len(values)
            for kind, name, parts, dtype, opset in outputs:
                shape = parts and new_shape(*parts)
                value = new_value(kind, name, shape, None if dtype is None else new_type(dtype))
                value._producer, value._index = node, len(values) - first
                if opset is not None:
                    value._opset = opset
                values.append(value)
            node._outputs = tuple(values[first:])
            nodes.append(node)
