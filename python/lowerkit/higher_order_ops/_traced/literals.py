"""Moves the literal tensors of a body that Dynamo has traced out of it, to be operands of its map.

torch.export lifts only the constants of the outermost graph. One that stays in a body keeps the
program from being saved or decomposed. Indexing makes them too, of a list or an assigned number.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

_MAKERS = (torch.tensor, torch.as_tensor, torch.asarray)

# Takes the arguments of torch.tensor, and gives the body's node for that tensor.
Lift = Callable[..., Node]


def _is_literal(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return all(map(_is_literal, data))
    return isinstance(data, int | float | complex)


def _data_of(node: Node) -> Any:
    """What the node makes a tensor of, if that is what it does."""
    if node.op == "call_function" and node.target in _MAKERS and node.args:
        return node.args[0]
    if node.op == "call_method" and node.target == "new_tensor" and len(node.args) > 1:
        return node.args[1]
    return None


def _lift_result(node: Node, lift: Lift) -> None:
    value = node.meta["example_value"]
    if not node.kwargs.get("requires_grad"):
        literal = lift(_data_of(node), dtype=value.dtype, device=value.device)
        # The body may write to it, or return it.
        with node.graph.inserting_before(node):
            copy = node.graph.call_method("clone", (literal,))
        node.replace_all_uses_with(copy, propagate_meta=True)
        node.graph.erase_node(node)


def _lift_indexing(node: Node, lift: Lift) -> None:
    def lifted(index: Any) -> Any:
        is_list = isinstance(index, list) and index and all(isinstance(x, int) for x in index)
        return lift(index, device="cpu") if is_list else index

    indexed: Any = node.args[0]
    target = indexed.meta.get("example_value") if isinstance(indexed, Node) else None
    if not isinstance(target, torch.Tensor):
        return
    index = node.args[1]
    node.update_arg(1, tuple(map(lifted, index)) if isinstance(index, tuple) else lifted(index))
    if node.target is operator.setitem and isinstance(node.args[2], int | float | complex):
        node.update_arg(2, lift(node.args[2], dtype=target.dtype, device=target.device))


def lift_literals(call: Node, body: Any, fake_mode: Any) -> None:
    def lift(data: Any, **options: Any) -> Node:
        with call.graph.inserting_before(call), fake_mode:
            literal = call.graph.call_function(torch.tensor, (data,), options)
            literal.meta = call.meta | {"example_value": torch.tensor(data, **options)}
        operands: Any = call.args[2]
        call.update_arg(2, [*operands, literal])
        with body.graph.inserting_after(body.graph.find_nodes(op="placeholder")[-1]):
            operand = body.graph.placeholder(f"literal_{len(operands)}")
        operand.meta = dict(literal.meta)
        return operand

    for node in list(body.graph.nodes):
        if _is_literal(_data_of(node)):
            _lift_result(node, lift)
        elif node.op == "call_function" and node.target in (operator.getitem, operator.setitem):
            _lift_indexing(node, lift)
    body.recompile()
