"""Finds a language model's head by its structure, and takes it out.

The head is a product with a matrix that has a column for each word, as an embedding table has a
row. Only a bias, a scale, a soft cap or a cast stands between it and an output.
"""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from onnx import ModelProto, NodeProto, TensorProto

from lowerkit.onnx._editor.edits import calls, outputs, removal, retyping, scopes
from lowerkit.onnx._editor.edits.scopes import Cut, Namespace, Scope
from lowerkit.onnx._file import protos

# The arguments of `remove_function` for a head that was exported as a function.
FUNCTION = "Linear_lm_head", 2, 0

_COPIES = ("Cast", "CastLike", "Identity")
_AFTER_HEAD = (
    *_COPIES,
    "Add",
    "Mul",
    "Div",
    "Tanh",
    "Reshape",
    "QuantizeLinear",
    "DequantizeLinear",
)
_LONGEST_CHAIN = 12


class _Head(NamedTuple):
    cut: Cut
    width: int  # of the hidden states


def is_a_function(model: ModelProto) -> bool:
    return any(FUNCTION[0] in str(node.op_type) for node in protos.all_nodes(model))


def _producer(scope: Scope, name: str) -> Any:
    return scope.home_of(name).definitions.get(name)


def _weight_shape(scope: Scope, name: str) -> list[int] | None:
    """The shape of a constant, which may have been cast, dequantized or transposed."""
    is_reversed = False
    for _ in range(_LONGEST_CHAIN):
        found = _producer(scope, name)
        if isinstance(found, NodeProto) and (value := protos.attribute_of(found, "value")):
            found = value.t
        if isinstance(found, TensorProto):
            return list(found.dims[::-1] if is_reversed else found.dims[:])
        if not isinstance(found, NodeProto) or not found.input:
            break
        if found.op_type == "Transpose":
            is_reversed ^= list(getattr(protos.attribute_of(found, "perm"), "ints", ())) != [0, 1]
        elif found.op_type not in (*_COPIES, "DequantizeLinear"):
            break
        name = found.input[0]
    return None


def _vocabularies(space: Namespace) -> set[int]:
    shapes = (
        _weight_shape(scope, node.input[0])
        for scope in space.scopes
        for node in scope.nodes
        if node.op_type in ("Gather", "GatherBlockQuantized") and node.input
    )
    return {shape[0] for shape in shapes if shape and len(shape) == 2}


def _matrix_of(scope: Scope, node: NodeProto) -> list[int] | None:
    """The rows and columns of the weight that the node multiplies its first input by."""
    if len(node.input) < 2 or protos.integer_of(node, "transA"):
        return None
    if node.op_type == "MatMulNBits":
        return [protos.integer_of(node, "K"), protos.integer_of(node, "N")]
    if node.op_type not in ("MatMul", "Gemm", "MatMulInteger"):
        return None
    shape = _weight_shape(scope, node.input[1])
    return (
        None
        if not shape or len(shape) != 2
        else shape[:: -1 if protos.integer_of(node, "transB") else 1]
    )


def _before(scope: Scope, name: str, op_type: str) -> str | None:
    found = _producer(scope, name)
    is_match = isinstance(found, NodeProto) and found.op_type == op_type and found.input
    return found.input[0] if is_match else None


def _operand_toward_head(scope: Scope, node: NodeProto) -> str | None:
    names = node.input[: 2 if node.op_type in ("Add", "Mul") else 1]
    computed = [name for name in names if _weight_shape(scope, name) is None]
    # Dynamic quantization computes its scale, and multiplies a cast of the product by it.
    is_scaling = node.op_type == "Mul" and computed and _before(scope, computed[0], "Cast")
    return computed[0] if len(computed) == 1 or is_scaling else None


def _heads(scope: Scope, name: str, vocabularies: set[int]) -> Iterator[_Head]:
    """The head that gives this value, or one for each branch of an If that gives it."""
    last, is_reshaped = None, False
    for _ in range(_LONGEST_CHAIN):
        home = scope.home_of(name)
        if not isinstance(node := home.definitions.get(name), NodeProto):
            return
        if protos.is_standard(node, "If") and last is None:
            position, bodies = node.output[:].index(name), home.bodies.get(id(node), ())
            ends = [(b, info.name) for b in bodies for info in b.body.output[position:][:1]]
            found = [list(_heads(*end, vocabularies)) for end in ends]
            yield from (head for each in found for head in each if all(found))
            return
        # A cast at the very end stays, so that the output keeps its type.
        if last is None and node.op_type not in _COPIES:
            last = home, node, name
        if last and (matrix := _matrix_of(home, node)):
            hidden: str | None = node.input[0]
            if node.op_type == "MatMulInteger":
                hidden = _before(home, node.input[0], "DynamicQuantizeLinear")
            elif is_reshaped:
                hidden = _before(home, node.input[0], "Reshape")
            if hidden and (
                matrix[1] in vocabularies or "lm_head" in f"{node.name} {node.input[1]}"
            ):
                yield _Head(Cut(last[0], last[1], hidden, last[2]), matrix[0])
            return
        if node.op_type not in _AFTER_HEAD or not (earlier := _operand_toward_head(home, node)):
            return
        scope, name, is_reshaped = home, earlier, is_reshaped or node.op_type == "Reshape"


def remove_by_structure(model: ModelProto) -> list[str]:
    """Gives the hidden states to each output of logits, and returns those outputs' names."""
    spaces = scopes.namespaces(model)
    root, vocabularies = spaces[0].root, _vocabularies(spaces[0])
    found = {i.name: list(_heads(root, i.name, vocabularies)) for i in model.graph.output}
    cuts = {id(head.cut.node): head.cut for heads in found.values() for head in heads}
    if not cuts or model.training_info:
        raise calls.NoMatchError(
            "output with a column for each row of an embedding, and no node whose type contains",
            FUNCTION[0],
            (node.op_type for node in protos.all_nodes(model)),
        )
    root.refuse_unsorted()
    retyping.replace_with_identities(spaces, list(cuts.values()))
    removal.bypass(list(cuts.values()))
    outputs.prune(Namespace(model).root, collections.Counter(), keeps_inputs=True)
    for info in model.graph.output:
        if found[info.name] and (dims := info.type.tensor_type.shape.dim):
            dims[-1].dim_value = found[info.name][0].width
    return [name for name, heads in found.items() if heads]
