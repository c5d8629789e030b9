"""Lets a traced body return integers, on which the backward of `map_impl` fails.

Each integer output is viewed as a float64 inside the body, and viewed back outside it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from lowerkit.higher_order_ops._operator import map_impl


def is_integral(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not (x.is_floating_point() or x.is_complex())


def as_bits(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.int64).view(torch.float64).clone()


def from_bits(bits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return bits.detach().view(torch.int64).to(dtype)


def integral_outputs(body: Any) -> dict[int, torch.dtype]:
    """The dtype of each integer or bool output of a traced body, by position."""
    if not isinstance(body, torch.fx.GraphModule):
        return {}
    (output,) = body.graph.find_nodes(op="output")
    notes = [getattr(node, "meta", {}) for node in torch.utils._pytree.tree_leaves(output.args)]
    values: list[Any] = [note.get("val", note.get("example_value")) for note in notes]
    return {index: x.dtype for index, x in enumerate(values) if is_integral(x)}


def map_through_bits(body: Any, xs: Sequence[Any], operands: Sequence[Any]) -> tuple[Any, ...]:
    types = integral_outputs(body)

    def disguised(*flat: Any) -> list[Any]:
        return [as_bits(x) if index in types else x for index, x in enumerate(body(*flat))]

    columns = enumerate(map_impl(disguised, xs, operands))
    return tuple(from_bits(x, types[index]) if index in types else x for index, x in columns)
