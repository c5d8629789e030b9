"""Cuts a model at some of its values, and drops what its outputs do not need."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper

from lowerkit.onnx._editor.edits import calls, inference, scopes
from lowerkit.onnx._editor.edits.scopes import Namespace, Scope
from lowerkit.onnx._file import protos


class Outcome(NamedTuple):
    dropped: dict[str, int]  # by kind
    shapeless: list[str]  # the outputs of unknown rank


def no_shape_warning(name: str) -> str:
    return (
        f"the rank of {name!r} could not be inferred, so it is declared without a shape; "
        "onnxruntime accepts that, and onnx's checker does not"
    )


def _drop_unread_branch_results(node: NodeProto, bodies: Sequence[Scope], read: set[str]) -> None:
    results = node.output[:]
    if all(len(body.body.output) == len(results) for body in bodies):
        for body in bodies:
            pairs = zip(body.body.output, results, strict=True)
            protos.keep_only(body.body.output, [info for info, name in pairs if name in read])
        node.output[:] = [name for name in results if name in read]


def prune(scope: Scope, dropped: collections.Counter[str], *, keeps_inputs: bool) -> set[str]:
    """Drops what the outputs do not need. Returns the outer names that are still read."""
    graph, nodes = scope.body, []
    needed = {info.name for info in graph.output}
    for node, reads, writes in zip(
        *map(reversed, (scope.nodes, scope.reads, scope.writes)), strict=True
    ):
        if needed.isdisjoint(writes):
            dropped["node"] += 1
            continue
        bodies = scope.bodies.get(id(node), ())
        if protos.is_standard(node, "If"):
            _drop_unread_branch_results(node, bodies, needed)
        needed.update(filter(None, reads))
        for body in bodies:
            needed |= prune(body, dropped, keeps_inputs=True)
        nodes.append(node)
    protos.keep_only(graph.node, nodes[::-1])
    notes = [note for note in graph.quantization_annotation if note.tensor_name in needed]
    protos.keep_only(graph.quantization_annotation, notes)
    needed.update(entry.value for note in notes for entry in note.quant_parameter_tensor_names)
    if scope.parent:
        needed.update(scope.inputs)
    elif keeps_inputs:
        needed.update(name for name in scope.inputs if scope.definitions.get(name) is None)
    made = {name for node in nodes for name in node.output[:]}
    for noun, entries, unwanted in (
        ("weight", graph.initializer, [t for t in graph.initializer if t.name not in needed]),
        (
            "weight",
            graph.sparse_initializer,
            [t for t in graph.sparse_initializer if t.values.name not in needed],
        ),
        ("input", graph.input, [info for info in graph.input if info.name not in needed]),
    ):
        dropped[noun] += len(unwanted)
        protos.remove_all(entries, unwanted)
    protos.keep_only(
        graph.value_info, [i for i in graph.value_info if i.name in needed or i.name in made]
    )
    return needed - scope.definitions.keys()


def _drop_uncalled_functions(model: ModelProto) -> int:
    functions = {protos.key_of(function): function for function in model.functions}
    reached = [model.graph]
    for body in reached if functions else ():
        defaults = protos.graphs_in(body.attribute_proto) if body is not reached[0] else ()
        for node in (node for each in (body, *defaults) for node in protos.nodes_under(each)):
            if (callee := functions.pop(protos.called_by(node), None)) is not None:
                reached.append(callee)
    protos.remove_all(model.functions, list(functions.values()))
    return len(functions)


def _has_rank(declared: TypeProto) -> bool:
    kind = declared.WhichOneof("value")
    return bool(kind) and (kind != "tensor_type" or declared.tensor_type.HasField("shape"))


def _refuse_other_names(space: Namespace, names: Sequence[str]) -> None:
    if not names:
        raise ValueError("a model needs at least one output")
    if space.model.training_info:
        raise ValueError("cannot cut a model that holds training graphs")
    for name in names:
        if name in space.root.definitions:
            continue
        if any(name in scope.definitions for scope in space.scopes):
            raise ValueError(f"{name!r} is inside a subgraph, so it cannot be an output")
        raise calls.NoMatchError("value named", name, space.root.definitions)
    space.root.refuse_unsorted()


def _infer_outputs(model: ModelProto) -> None:
    open_outputs = [info for info in model.graph.output if not _has_rank(info.type)]
    if not open_outputs or not inference.is_affordable(scopes.namespaces(model)):
        return
    inferred = inference.infer(inference.without_weights(model), follows_data=True)
    found = {info.name: info.type for info in inferred.graph.output} if inferred else {}
    for info in open_outputs:
        if info.name in found and found[info.name].WhichOneof("value"):
            info.type.CopyFrom(found[info.name])
            for dim in info.type.tensor_type.shape.dim:
                if inference.INVENTED_SYMBOL.fullmatch(str(dim.dim_param)):
                    dim.ClearField("dim_param")


def keep_outputs(model: ModelProto, names: Iterable[str]) -> Outcome:
    wanted, graph = list(dict.fromkeys(calls.as_names(names))), model.graph
    space = Namespace(model)
    _refuse_other_names(space, wanted)
    calls.refuse_recursion(model)
    declared = {info.name: info for info in (*graph.value_info, *graph.input, *graph.output)}
    chosen = []
    for name in wanted:
        if name in space.root.outputs:
            chosen.append(declared.pop(name))
        elif name in declared:
            chosen.append(protos.append_copy(graph.output, declared.pop(name)))
        else:
            chosen.append(graph.output.add(name=name))
            if isinstance(tensor := space.root.definitions[name], TensorProto):
                chosen[-1].type.CopyFrom(
                    helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
                )
    # An old output may still be computed, and its type helps to infer the new ones.
    chosen_names = set(wanted)
    protos.remove_all(graph.value_info, [i for i in graph.value_info if i.name in chosen_names])
    described = {info.name for info in graph.value_info} | space.root.inputs.keys()
    for info in graph.output:
        if info.name in declared and info.name not in described:
            protos.append_copy(graph.value_info, info)
            described.add(info.name)
    protos.keep_only(graph.output, chosen)
    dropped = collections.Counter(node=0, weight=0, input=0)
    prune(space.root, dropped, keeps_inputs=False)
    dropped["function"] = _drop_uncalled_functions(model)
    _infer_outputs(model)
    return Outcome(dropped, [info.name for info in graph.output if not _has_rank(info.type)])
