"""Runs an ONNX model a few nodes at a time, to see each value without holding them all."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, inliner

from lowerkit._check.locating import Run, Step, sketch
from lowerkit._check.report import Fault
from lowerkit._check.runtimes import ort
from lowerkit.onnx._editor.edits.scopes import FREE_INITIALIZERS
from lowerkit.onnx._editor.storage import loading, weights
from lowerkit.onnx._file import protos

_NODES_AT_ONCE = 12
_OF_SIZES = ("Shape", "Size")
_REARRANGING = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Identity", "Cast")
_FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16


def _type_of(text: str) -> TypeProto:
    """From onnxruntime's notation, such as "seq(tensor(float))"."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "tensor":
        return helper.make_tensor_type_proto(TensorProto.DataType.Value(inner.upper()), None)
    wrap = helper.make_sequence_type_proto if kind == "seq" else helper.make_optional_type_proto
    return wrap(_type_of(inner))


def _names_read(node: NodeProto) -> list[str]:
    graphs = protos.graphs_in(node.attribute)
    inner = (name for graph in graphs for each in graph.node for name in _names_read(each))
    returned = (output.name for graph in graphs for output in graph.output)
    return [*filter(None, node.input), *inner, *returned]


class _Stepper:
    def __init__(self, model: ModelProto, feed: Mapping[str, Any]) -> None:
        self._model, graph = model, model.graph
        self._weights = {x.name: x for x in graph.initializer if x.name not in feed}
        self._defined = {*feed, *self._weights, *(x for node in graph.node for x in node.output)}
        self._readers = collections.Counter(x for node in graph.node for x in self._reads(node))
        self._live = dict(feed)
        self._types = {info.name: _type_of_input(info) for info in graph.input}
        self._fed = set(feed)
        self.steps: list[Step] = []
        self.makers: dict[str, int] = {}
        self.lengths: dict[str, int] = {}  # of sequences
        for name, value in feed.items():
            self._note(name, value, [], Fault(), computes=False)

    def _reads(self, node: NodeProto) -> list[str]:
        return [name for name in dict.fromkeys(_names_read(node)) if name in self._defined]

    def _note(
        self, name: str, value: Any, reads: list[str], place: Fault, *, computes: bool
    ) -> None:
        sources = [self.makers[each] for each in reads if each in self.makers]
        if isinstance(value, list):
            self.lengths[name] = len(value)
        self.makers[name] = len(self.steps)
        self.steps.append(Step(sources, sketch(value), place, computes))

    def _compute(self, nodes: Sequence[NodeProto]) -> None:
        model = self._model
        piece = ModelProto(ir_version=max(model.ir_version, FREE_INITIALIZERS))
        piece.opset_import.extend(model.opset_import)
        piece.functions.extend(model.functions)
        piece.graph.node.extend(nodes)
        made = [name for node in nodes for name in node.output if name]
        feed = {}
        for name in {name for node in nodes for name in self._reads(node)}.difference(made):
            tensor = self._weights.get(name)
            if tensor is None:
                feed[name] = self._live[name]
                piece.graph.input.add(name=name, type=self._types[name])
            elif tensor.data_type in _FLOATS and weights.is_external(tensor):  # it may pass 2 GiB
                feed[name] = weights.to_array(tensor)
                piece.graph.input.append(
                    helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
                )
            else:
                piece.graph.initializer.append(tensor)
        for name in made:
            piece.graph.output.add(name=name)
        weights.load_all(piece)
        session = ort.open_session(piece.SerializeToString())
        self._live.update(zip(made, ort.run(session, feed), strict=True))
        self._types.update((output.name, _type_of(output.type)) for output in session.get_outputs())

    def run(self, nodes: Sequence[NodeProto]) -> None:
        """A node that fails has no results, and neither have those that read them."""
        try:
            self._compute(nodes)
        except Exception:
            if len(nodes) > 1:
                for node in nodes:
                    self.run([node])
                return
        for node in nodes:
            reads = self._reads(node)
            is_fed = node.op_type not in _OF_SIZES and not self._fed.isdisjoint(reads)
            for name in filter(None, node.output):
                self._fed.update([name] * is_fed)
                place = Fault(node=node.name or name, node_type=node.op_type)
                computes = name not in self._live or (is_fed and node.op_type not in _REARRANGING)
                self._note(name, self._live.get(name), reads, place, computes=computes)
            self._readers.subtract(reads)
        for name in {x for node in nodes for x in (*self._reads(node), *node.output)}:
            if not self._readers[name]:
                self._live.pop(name, None)

    def note_folded_constants(self) -> None:
        """Eager PyTorch computes what the exporter has folded."""
        for name, tensor in self._weights.items():
            if protos.element_count(tensor) <= 1 << 20:
                self.steps.append(
                    Step([], sketch(weights.to_array(tensor)), Fault(node=name), False)
                )


def _type_of_input(info: Any) -> TypeProto:
    return helper.make_tensor_type_proto(info.type.tensor_type.elem_type, None)


def record(path: str, feed: Mapping[str, Any]) -> Run:
    model, origin = loading.load(path)
    if model.functions:
        with contextlib.suppress(Exception):  # then each call is one step
            model = inliner.inline_local_functions(model)
    stepper, nodes = _Stepper(model, feed), model.graph.node
    stepper.note_folded_constants()
    for start in range(0, len(nodes), _NODES_AT_ONCE):
        stepper.run(nodes[start : start + _NODES_AT_ONCE])
    del origin  # the weights could be read until here
    names = [x.name for x in model.graph.output for _ in range(stepper.lengths.get(x.name, 1))]
    return Run(stepper.steps, [stepper.makers.get(name) for name in names])
