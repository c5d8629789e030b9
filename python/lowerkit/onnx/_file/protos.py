"""Walks over ONNX's messages, and edits of their lists that keep each entry's identity."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

# Protobuf parses 100 nested messages, and each subgraph takes three.
DEEPEST_NESTING = 31
STANDARD_DOMAINS = ("", "ai.onnx")
GRAPH_TYPES = (AttributeProto.GRAPH, AttributeProto.GRAPHS)
# NumPy's limit. It also keeps a product of dims cheap.
HIGHEST_RANK = 64

Body: TypeAlias = GraphProto | FunctionProto
# Of a function or an operator: domain, name and overload.
Key: TypeAlias = tuple[str, str, str]

# Protobuf's lists end an iteration with an exception, which costs more than a copy of a short
# list. Hence the `[:]` in the loops that run once for each node.


def is_standard(node: NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in STANDARD_DOMAINS


def domain_of(message: Any) -> str:
    domain: str = message.domain
    return "" if domain in STANDARD_DOMAINS else domain


def key_of(function: FunctionProto) -> Key:
    return domain_of(function), function.name, function.overload


def called_by(node: NodeProto) -> Key:
    return domain_of(node), node.op_type, node.overload


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def attribute_of(node: NodeProto | None, name: str) -> Any:
    """The node's attribute of that name, or None."""
    return next((each for each in node.attribute[:] if each.name == name), None) if node else None


def integer_of(node: NodeProto, name: str) -> int:
    """The value of an integer attribute, or 0 if it is not set."""
    return int(getattr(attribute_of(node, name), "i", 0))


def element_count(tensor: Any) -> int:
    """The product of the dims, or -1 for a shape that no tensor can have."""
    dims = tensor.dims[:]
    return -1 if len(dims) > HIGHEST_RANK or (dims and min(dims) < 0) else int(math.prod(dims))


def graphs_in(attributes: Any) -> list[GraphProto]:
    found = []
    for attribute in attributes[:]:
        if attribute.HasField("g"):
            found.append(attribute.g)
        elif attribute.type == AttributeProto.GRAPHS:
            found += attribute.graphs
    return found


def check_nesting(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise ValueError(f"subgraphs are nested more than {DEEPEST_NESTING} deep")


def nodes_under(body: Body, depth: int = 0) -> Iterator[NodeProto]:
    """The nodes of a body and of its subgraphs."""
    check_nesting(depth)
    for node in body.node:
        yield node
        for graph in graphs_in(node.attribute):
            yield from nodes_under(graph, depth + 1)


def training_graphs(model: ModelProto) -> list[GraphProto]:
    parts = ("initialization", "algorithm")
    return [getattr(i, part) for i in model.training_info for part in parts if i.HasField(part)]


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    for body in (model.graph, *training_graphs(model), *model.functions):
        yield from nodes_under(body)


def _attribute_tensors(
    attributes: Any, is_weight: bool, depth: int
) -> Iterator[tuple[TensorProto, bool]]:
    for attribute in attributes[:]:
        kind = attribute.type
        if kind in (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT):
            continue
        if attribute.HasField("t"):
            yield attribute.t, is_weight
            if kind == AttributeProto.TENSOR:
                continue
        for tensor in attribute.tensors:
            yield tensor, False
        yield from _sparse_parts([attribute.sparse_tensor, *attribute.sparse_tensors])
        for graph in graphs_in([attribute]):
            yield from _body_tensors(graph, depth + 1)


def _sparse_parts(tensors: Iterable[Any]) -> Iterator[tuple[TensorProto, bool]]:
    for sparse in tensors:
        for part in ("values", "indices"):
            if sparse.HasField(part):
                yield getattr(sparse, part), False


def _body_tensors(body: Body, depth: int = 0) -> Iterator[tuple[TensorProto, bool]]:
    check_nesting(depth)
    for node in body.node:
        if attributes := node.attribute:
            yield from _attribute_tensors(attributes, is_standard(node, "Constant"), depth)
    if isinstance(body, GraphProto):
        for tensor in body.initializer:
            yield tensor, True
        yield from _sparse_parts(body.sparse_initializer)


def all_tensors(model: ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor, and whether ONNX's loaders would look for its data in another file."""
    yield from _body_tensors(model.graph)
    for graph in training_graphs(model):
        yield from ((tensor, False) for tensor, _ in _body_tensors(graph))
    for function in model.functions:
        yield from _body_tensors(function)
        defaults = _attribute_tensors(function.attribute_proto, False, 0)
        yield from ((tensor, False) for tensor, _ in defaults)


def append_copy(entries: Any, message: Any) -> Any:
    """Appends a copy and returns it. Protobuf's `append` is slower, since it serializes."""
    copy = entries.add()
    copy.CopyFrom(message)
    return copy


def keep_only(entries: Any, wanted: Sequence[Any]) -> None:
    """Leave these entries of a list of messages, in this order.

    Sorting moves pointers. Removing one by one is quadratic, and refilling makes copies, which
    would detach the entries that callers hold.
    """
    ranks, last = {id(entry): rank for rank, entry in enumerate(wanted)}, len(wanted)
    if entries:
        entries.sort(key=lambda entry: ranks.get(id(entry), last))
        del entries[last:]


def remove_all(entries: Any, unwanted: Sequence[Any]) -> None:
    if doomed := {id(entry) for entry in unwanted}:
        entries.sort(key=lambda entry: id(entry) in doomed)
        del entries[len(entries) - len(doomed) :]
