"""Adds the nodes of one call to the exporter's graph. It is the rules' emitter for onnx_ir.

csrc/python/opset/fixes.c calls `add_node`, the facts of the graph, and a rule's helpers.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from torch.onnx._internal.exporter._tensors import SymbolicTensor

from lowerkit.onnx._fixes.element_types import ElementTypes, T, is_constant, signature_of

# The exporter lowers to this opset, and converts the model afterwards.
_OPSET = 18
_MOST_ELEMENTS_OF_A_SHAPE = 64
_Number = int | float


def _attribute(key: str, value: Any) -> Any:
    """The key ends in the letter of its type, as in `axis_i`."""
    name, _, letter = key.rpartition("_")
    convert: Any = {"i": int, "f": float}.get(letter, lambda same: same)
    value = [convert(item) for item in value] if isinstance(value, list) else convert(value)
    return ir.AttrInt64s(name, []) if value == [] else ir.convenience.convert_attribute(name, value)


def _type_proto(value: Any, dtype: Any) -> Any:
    sizes = (
        None if value.shape is None else [s if isinstance(s, int) else None for s in value.shape]
    )
    return onnx.helper.make_tensor_type_proto(dtype, sizes)


class Emitter:
    """`recorder` is the exporter's, whose list of nodes goes into the graph after the call."""

    def __init__(self, recorder: Any, opset: int) -> None:
        self.recorder = recorder
        self.types = ElementTypes(opset)
        self._open_bodies: list[tuple[int, list[Any]]] = []

    # ---- Nodes

    def add_node(
        self, operator: str, inputs: Sequence[Any], outputs: int, attributes: dict[str, Any]
    ) -> Any:
        """A number among the inputs gets the type of the others, and a list becomes a vector."""
        signature = signature_of(operator, _OPSET)
        values = list(inputs)
        for index, item in enumerate(inputs):
            if isinstance(item, _Number | list):
                assert signature is not None
                name = signature.input(index)
                peers = (x for at, x in enumerate(inputs) if signature.input(at) == name)
                choices = [*filter(None, map(self.type, peers))]
                choices += signature.allowed[name] if len(signature.allowed[name]) == 1 else []
                values[index] = self.value_of(item, next(iter(choices), None))
        while values and values[-1] is None:
            values.pop()
        node = ir.Node(
            "",
            operator,
            values,
            [_attribute(key, value) for key, value in attributes.items() if value is not None],
            outputs=[SymbolicTensor(self.recorder.opset) for _ in range(outputs)],
            version=onnx.defs.get_schema(operator, _OPSET).since_version,
        )
        results = self.append(node)
        for result, output in zip(results, node.outputs, strict=True):
            result.shape = output.shape
        return results[0] if outputs == 1 else results

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        return self.add_node(operator, inputs, 1, attributes)

    def cast(self, value: Any, dtype: Any) -> Any:
        return value if self.type(value) == dtype else self.op("Cast", value, to_i=dtype)

    def append(self, node: Any, *, is_stocks: bool = False) -> list[Any]:
        """Adds the node, with casts around it if it lacks a type. Returns its results."""
        types, signature = self.types, self.types.signature(node)
        changes = types.changes(node)
        for index, value in enumerate(node.inputs if changes else ()):
            assert signature is not None
            if signature.input(index) in changes and types.of(value) is not None:
                meant, used = changes[signature.input(index)]
                node.replace_input_with(index, self.cast(self._retyped(value, meant), used))
        self.recorder.nodes.append(node)
        types.follow(node)
        if not is_stocks:
            self._describe_outputs(node)
        results = list(node.outputs)
        for index, output in enumerate(results if changes else ()):
            assert signature is not None
            if signature.output(index) in changes:
                results[index] = self.cast(output, changes[signature.output(index)][0])
        return results

    def _retyped(self, value: Any, dtype: Any) -> Any:
        if self.type(value) != dtype and (number := self.written_number(value)) is not None:
            return self.value_of(number, dtype)
        return self.cast(value, dtype)

    def _describe_outputs(self, node: Any) -> None:
        """Stock's lowerings and later rules read the types and ranks of their inputs."""
        for output in node.outputs:
            output.type = (dtype := self.types.of(output)) and ir.TensorType(dtype)
        if node.op_type == "Constant":
            node.outputs[0].shape = ir.Shape(node.attributes["value"].value.shape.dims)
            return
        inputs = {str(at): value for at, value in enumerate(node.inputs) if value is not None}
        if not all(map(self.type, inputs.values())) or node.op_type == "Scan":
            return
        names = [str(at) if str(at) in inputs else "" for at in range(len(node.inputs))]
        proto = onnx.helper.make_node(
            node.op_type, names, [f"y{at}" for at in range(len(node.outputs))]
        )
        proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        tensors = {name: self._small_tensor(value) for name, value in inputs.items()}
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, _OPSET),
                proto,
                {name: _type_proto(value, self.type(value)) for name, value in inputs.items()},
                {
                    name: ir.serde.serialize_tensor(t)
                    for name, t in tensors.items()
                    if t is not None
                },
            )
            for name, kind in inferred.items():
                node.outputs[int(name[1:])].shape = ir.serde.deserialize_type_proto_for_shape(kind)

    def _small_tensor(self, value: Any) -> Any:
        attribute = value.producer().attributes.get("value") if is_constant(value) else None
        if attribute is None or attribute.value.size > _MOST_ELEMENTS_OF_A_SHAPE:
            return None
        return attribute.value

    def written_number(self, value: Any) -> Any:
        """The Python number or list that stock made a constant from, before it was rounded."""
        if not is_constant(value):
            return None
        [attribute] = value.producer().attributes.values()
        if attribute.name != "value":
            return list(attribute.value) if attribute.name.endswith("s") else attribute.value
        for (number, *_), pooled in self.recorder.constant_farm.items():
            if pooled is value:
                return list(number) if isinstance(number, tuple) else number
        return None

    # ---- The facts of the graph; see csrc/opset/rule.h

    def sizes(self, value: Any) -> list[int | None] | None:
        if not isinstance(value, ir.Value) or value.shape is None:
            return None
        return [size if isinstance(size, int) else None for size in value.shape]

    def type(self, value: Any) -> Any:
        return self.types.of(value) if isinstance(value, ir.Value) else None

    def constant(self, value: Any) -> Any:
        if not isinstance(value, ir.Value):
            return value
        tensor = self._small_tensor(value)
        return None if tensor is None else tensor.numpy().tolist()

    def shaped(self, value: Any, _: Any, sizes: list[int | None] | None) -> Any:
        if sizes is not None:
            value.shape = ir.Shape(sizes)
        return value

    def tensor(self, data: Any, dtype: int) -> Any:
        """As in torch, a number that the type cannot hold wraps around, or becomes infinite."""
        with np.errstate(all="ignore"):
            return ir.Tensor(np.array(data).astype(T(dtype).numpy()), dtype=T(dtype))

    def opset(self) -> int:
        return self.types.opset

    # ---- The helpers that rules call

    def value_of(self, item: Any, dtype: Any = None) -> Any:
        """A value for a number, or for a list of numbers and scalar or vector values."""
        if isinstance(item, ir.Value):
            return item if dtype is None else self.cast(item, dtype)
        parts = item if isinstance(item, list) else [item]
        if any(isinstance(part, ir.Value) for part in parts):
            vectors = [self.reshape(p, [-1]) if isinstance(p, ir.Value) else [p] for p in parts]
            return self.op("Concat", *vectors, axis_i=0)
        if dtype is None:
            kinds = set(map(type, parts))
            dtype = T.FLOAT if float in kinds else T.BOOL if kinds == {bool} else T.INT64
        return self.op("Constant", value_t=self.tensor(item, dtype))

    def reshape(self, value: Any, sizes: Any) -> Any:
        if isinstance(value, _Number):
            value = self.value_of(value)
        result = self.op("Reshape", value, sizes, allowzero_i=1)
        if result.shape is None and isinstance(sizes, list):
            result.shape = ir.Shape([s if isinstance(s, int) and s >= 0 else None for s in sizes])
        return result

    def no_input(self) -> None:
        return None

    def has_fixed_shape(self, value: Any) -> bool:
        return value.shape is not None and bool(value.shape.is_static())

    def have_one_shape(self, first: Any, second: Any) -> bool:
        """Whether that is sure. Dynamic sizes agree if they have one name. A number is a scalar."""
        one, other = (x.shape if isinstance(x, ir.Value) else ir.Shape([]) for x in (first, second))
        if one is None or other is None or one.dims != other.dims:
            return False
        return all(isinstance(size, int) or size.value for size in one)

    def fitting_factor(self, size: int | None, factor: float) -> float:
        """The factor, or else the nearest float32 by which Resize gets the size that torch gets."""
        if size is None:
            return factor
        wanted, near = math.floor(size * factor), np.float32(factor)
        tried = (near, *(np.nextafter(near, np.float32(end)) for end in (np.inf, 0)))
        fitting = (each for each in tried if math.floor(np.float32(size) * each) == wanted)
        return factor if (found := next(fitting, near)) == near else float(found)

    def begin_scan(self, states: list[Any], sequence: Any) -> list[Any]:
        """Later nodes form the body of a Scan. Returns the states and the row that it takes."""
        inputs = [SymbolicTensor(self.recorder.opset) for _ in (*states, sequence)]
        for inner, outer in zip(inputs, (*states, sequence), strict=True):
            sizes = self.sizes(outer)
            inner.type = ir.TensorType(self.type(outer))
            self.shaped(inner, None, sizes[1:] if sizes and outer is sequence else sizes)
        self._open_bodies.append((len(self.recorder.nodes), [inputs, states, sequence]))
        return inputs

    def end_scan(self, new_states: list[Any], row: Any, is_backward: bool) -> list[Any]:
        """Returns the last states, and then the rows stacked."""
        outputs = [self.op("Identity", value) for value in (*new_states, row)]
        start, (inputs, states, sequence) = self._open_bodies.pop()
        nodes, self.recorder.nodes[start:] = self.recorder.nodes[start:], []
        # Unnamed values would get the names of values in the graph around them.
        prefix = f"{self.body_name()}_{start}"
        for number, value in enumerate([*inputs, *(y for node in nodes for y in node.outputs)]):
            value.name = f"{prefix}_{number}"
        attributes = {
            "body_g": ir.Graph(inputs, outputs, nodes=nodes, name=prefix),
            "num_scan_inputs_i": 1,
            "scan_input_directions_i": [is_backward],
            "scan_output_directions_i": [is_backward],
        }
        results: list[Any] = self.add_node("Scan", [*states, sequence], len(outputs), attributes)
        for result, inner in zip(results, outputs, strict=True):
            sizes, result.type = self.sizes(inner), inner.type
            self.shaped(
                result, None, sizes if inner is not outputs[-1] else sizes and [None, *sizes]
            )
        return results

    def body_name(self) -> str:
        return "body"
