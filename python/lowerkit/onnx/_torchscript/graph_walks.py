"""Quicker forms of the exporter's Python walks over a whole graph.

The end of one of torch's iterators is a C++ exception, which costs more than the rest of a node's
visit. These count a node's inputs, or let torch do the search.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch


def inputs_of(node: Any) -> Iterator[Any]:
    return itertools.islice(node.inputs(), node.inputsSize())


def outputs_of(node: Any) -> Iterator[Any]:
    return itertools.islice(node.outputs(), node.outputsSize())


def flood(
    starts: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]
) -> Iterator[tuple[int, Any]]:
    """Each value that can be reached, once, with its number. The walk goes only as far as asked."""
    first = {value.unique(): value for value in starts}
    yield from first.items()
    reached, pending = set(first), list(first.values())
    while pending:
        for value in neighbours(pending.pop()):
            if (number := value.unique()) not in reached:
                reached.add(number)
                pending.append(value)
                yield number, value


def prove(
    claim: Any,
    premises: Callable[[Any], Iterable[Any] | None],
    key: Callable[[Any], Hashable],
    verdicts: dict[Hashable, bool],
) -> bool:
    """Whether the claim has premises, and each of those can be proved. No claim that is in
    `verdicts` is looked at again, so all the proofs about one graph take linear time."""
    path: list[tuple[Hashable, Iterator[Any]]] = [(None, iter([claim]))]
    while path:
        if (step := next(path[-1][1], None)) is None:
            verdicts[path.pop()[0]] = True
        elif (name := key(step)) not in verdicts:
            verdicts[name] = False  # until all of its premises hold
            if (needed := premises(step)) is None:
                return False
            path.append((name, iter(needed)))
        elif not verdicts[name]:
            return False
    return True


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
