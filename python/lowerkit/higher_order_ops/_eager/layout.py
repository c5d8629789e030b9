"""Reads the pytree layouts that csrc/python/map/tree.c makes, to say what is wrong and where."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowerkit.errors import MapError

# (kind, type, context, children, flatten, unflatten)
Layout = tuple[Any, ...]

RESULT_RULE = "a result may hold only tensors, integers and None"

_TENSOR, _NOTHING, _INTEGER, _FOREIGN, _TUPLE, _LIST, _DICT, _NAMED, _REGISTERED = range(9)


def node_functions(value: object) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """How torch takes this value apart and puts it together, unless it is a leaf."""
    node = pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))
    return None if node is None else (node.flatten_fn, node.unflatten_fn)


def _steps(layout: Layout) -> list[str]:
    """The text that reaches each child in Python code, such as ".name" or "[0]", for messages."""
    kind, cls, context, children = layout[:4]
    if kind == _NAMED:
        return [f".{name}" for name in cls._fields]
    # A registered type's context can be anything. In torch's own, the keys come first or last.
    guesses = [context, *context[:1], *context[-1:]] if isinstance(context, list) else [context]
    for keys in reversed(guesses):
        if isinstance(keys, list | tuple) and len(keys) == len(children):
            if issubclass(cls, Mapping):
                return [f"[{key!r}]" for key in keys]
            if dataclasses.is_dataclass(cls):
                return [f".{key}" for key in keys]
    return [f"[{index}]" for index in range(len(children))]


def leaf_names(layout: Layout, name: str) -> Iterator[str]:
    if layout[0] <= _FOREIGN:
        yield name
    for step, child in zip(_steps(layout), layout[3], strict=True):
        yield from leaf_names(child, name + step)


def result_name(layout: Layout, index: int) -> str:
    return list(leaf_names(layout, "result"))[index]


def _summary(layout: Layout) -> str:
    kind, cls, context, children = layout[:4]
    if kind <= _INTEGER:
        return ("a tensor", "None", "an integer")[kind]
    if kind == _FOREIGN:
        return f"a {cls.__name__}"
    if kind == _DICT:
        return f"a dict with keys {list(context)}"
    described = f"a {cls.__name__} of {len(children)}"
    return f"{described} with {context!r}" if kind == _REGISTERED and context else described


def differences(first: Layout, other: Layout, name: str) -> Iterator[tuple[str, str, str]]:
    """Each place where two layouts differ, and what either has there."""
    if first[0] == other[0] == _DICT and set(first[2]) == set(other[2]):
        by_key = dict(zip(other[2], other[3], strict=True))
        others = [by_key[key] for key in first[2]]
    elif first[0] == other[0] <= _FOREIGN or (
        first[:3] == other[:3] and len(first[3]) == len(other[3])
    ):
        others = other[3]
    else:
        yield name, _summary(first), _summary(other)
        return
    for step, ours, theirs in zip(_steps(first), first[3], others, strict=True):
        yield from differences(ours, theirs, name + step)


def unstackable(name: str, leaf: object) -> MapError:
    return MapError(f"map: {name} is a {type(leaf).__name__} in row 0; {RESULT_RULE}")


def check_mappable(leaves: list[Any], names: Callable[[], list[str]]) -> None:
    """Raises MapError unless each leaf is a tensor that has rows.

    The caller compares their sizes, which may be symbolic.
    """
    if not leaves:
        raise MapError("map: xs holds no tensor, so there is nothing to map over")
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor):
            found = "None" if leaf is None else f"of type {type(leaf).__name__}"
            raise MapError(f"map: {names()[index]} is {found}; xs may hold only tensors")
        if leaf.dim() == 0:
            raise MapError(f"map: {names()[index]} is a 0-d tensor, which has no rows to map over")


def unequal_rows(names: list[str], index: int, count: int, first_count: int) -> MapError:
    return MapError(
        f"map: the leading sizes differ: {names[index]} has {count} rows, "
        f"but {names[0]} has {first_count}"
    )
