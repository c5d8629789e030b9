"""Quicker forms of the exporter's Python walks over a whole graph.

The end of one of torch's iterators is a C++ exception, which costs more than the rest of a node's
visit. These count a node's inputs, or let torch do the search.
"""

from collections.abc import Callable
from typing import Any

import torch


def name_values(graph: Any, params: dict[str, Any]) -> None:
    """Names each value that has only a number after the first node that reads it."""
    for node in graph.nodes():
        for position in range(node.inputsSize()):
            value = node.inputsAt(position)
            number = value.debugName()
            if number.isdigit() and int(number) == value.unique():
                name = f"{node.kind()}_{number}"
                value.setDebugName(name)
                if number in params:
                    params[name] = params.pop(number)


def may_hold_tensor_lists(graph: Any, is_tensor_list: Callable[[Any], object]) -> bool:
    """Whether any constant, in any block, is a list of tensors."""
    return any(
        isinstance(node.output().type(), torch.ListType) and is_tensor_list(node)
        for node in graph.findAllNodes("prim::Constant")
    )
