"""Folds a Transpose into the initializer that only it reads. The initializer keeps its name."""

from collections.abc import Iterable, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto

from lowerkit.onnx._editor.edits.scopes import FREE_INITIALIZERS, Names, Namespace, Scope, Value
from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._file import elements, protos


def _checked(perm: Sequence[int] | None, rank: int) -> list[int] | None:
    axes = list(reversed(range(rank)) if perm is None else perm)
    return axes if sorted(axes) == list(range(rank)) else None


def _permute(tensor: TensorProto, perm: Sequence[int]) -> None:
    if weights.is_external(tensor):
        entry = weights.location_entry(tensor)
        entry.value = weights.permuted_ticket(entry.value, perm)
    else:
        elements.store(weights.to_array(tensor).transpose(perm), tensor)
        weights.mark_embedded(tensor, None)
    tensor.dims[:] = [tensor.dims[axis] for axis in perm]


def _redeclare(scope: Scope, folded: dict[Value, list[int]]) -> None:
    for info in (*scope.body.input, *scope.body.value_info):
        home = scope.home_of(info.name)
        if (home, info.name) in folded and info.type.tensor_type.HasField("shape"):
            shape = info.type.tensor_type.shape
            shape.ClearField("dim")
            for extent in home.definitions[info.name].dims:
                shape.dim.add(dim_value=extent)


def fold_in_proto(model: ModelProto) -> int:
    """Folds the Transposes of a ModelProto, and returns their number.

    A weight that is on disk is only marked now, and is permuted as it is written.
    """
    space = Namespace(model)
    annotated = {n.tensor_name for s in space.scopes for n in s.body.quantization_annotation}
    folded: dict[Value, list[int]] = {}
    # The weight that the result of a folded Transpose stands for, so that chains fold too.
    stands_for: dict[Value, Value] = {}
    cuts: list[tuple[Scope, NodeProto]] = []
    for scope in space.scopes:
        for node in scope.nodes:
            if (
                not protos.is_standard(node, "Transpose")
                or not len(node.input) == len(node.output) == 1
            ):
                continue
            source = node.input[0]
            read = scope.home_of(source), source
            home, name = weight = stands_for.get(read, read)
            tensor = home.fixed_initializer(name)
            if tensor is None or read[0].uses[source] != 1 or source in annotated:
                continue
            given = getattr(protos.attribute_of(node, "perm"), "ints", None)
            perm = _checked(given, len(tensor.dims))
            if perm is not None and (weight in folded or weights.can_permute(tensor)):
                folded[weight] = [folded[weight][a] for a in perm] if weight in folded else perm
                stands_for[scope, node.output[0]] = weight
                cuts.append((scope, node))
    for (home, name), perm in folded.items():
        _permute(home.definitions[name], perm)
    for scope, node in cuts:
        scope.bypass(node, node.input[0], node.output[0])
    if cuts:
        for scope in space.scopes:
            _redeclare(scope, folded)
        space.commit()
    return len(cuts)


def _only_transpose_of(value: Any) -> tuple[Any, list[int]] | None:
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or value.const_value is None:
        return None
    node = readers[0]
    if not protos.is_standard(node, "Transpose") or node.graph is None:
        return None
    given = node.attributes.get("perm")
    perm = _checked(None if given is None else given.value or (), len(value.const_value.shape))
    return None if perm is None else (node, perm)


def _values_of(graphs: Iterable[Any]) -> list[Any]:
    values: list[Any] = []
    for graph in graphs:
        values += *graph.inputs, *graph.initializers.values()
        values += (value for node in graph for value in node.outputs)
    return values


def fold_in_ir(model: Any) -> None:
    """Folds the Transposes of an onnx_ir model, whose values know their readers."""
    import onnx_ir as ir

    graphs = [model.graph, *model.graph.subgraphs()]
    names = Names(value.name for value in _values_of(graphs))
    for graph in graphs:
        inputs, folded = set(graph.inputs), set()
        is_listed = graph is model.graph and model.ir_version < FREE_INITIALIZERS
        for value in [v for v in graph.initializers.values() if is_listed or v not in inputs]:
            while found := _only_transpose_of(value):
                (node, perm), old = found, value.const_value
                array = old.numpy().transpose(perm)
                if old.dtype == ir.DataType.STRING:
                    value.const_value = ir.StringTensor(array.copy(), name=value.name)
                else:
                    value.const_value = ir.Tensor(array, old.dtype, name=value.name)
                value.shape, value.dtype = ir.Shape(array.shape), old.dtype
                folded.add(value.name)
                if node.outputs[0].is_graph_output():
                    node.op_type = "Identity"
                    node.attributes.clear()
                else:
                    ir.convenience.replace_all_uses_with(node.outputs[0], value)
                    node.graph.remove(node, safe=True)
        # A weight may now be read in a subgraph that has another value of its name.
        for value in _values_of(graph.subgraphs() if folded else ()):
            if value.name in folded:
                value.name = names.fresh(value.name)
