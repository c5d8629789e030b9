"""Finds the weights whose values can have no effect on TorchScript's shape inference.

Inference folds what it can compute, and uses a folded value when it is a shape, a scale or a
bound. All of those are scalars or short vectors, and none depends on the data of a model's input.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from lowerkit.onnx._torchscript.graph_walks import flood, outputs_of

# These read their input's shape only, which inference knows without the value.
_SHAPE_READERS = frozenset({"onnx::Shape", "onnx::Size"})

_FLOAT_TYPES = frozenset({"Float", "Double", "Half", "BFloat16"})
_LONGEST_SHAPE = 64


def _consumers(value: Any) -> Iterator[Any]:
    for use in value.uses():
        node = use.user
        if node.kind() not in _SHAPE_READERS:
            yield from outputs_of(node)


def _is_folded_to_another_shape(node: Any) -> bool:
    """Folding ignores the axes input of a ReduceProd, and squeezes nothing without axes."""
    if node.kind() == "onnx::Squeeze":
        return bool(node.inputsSize() == 1 and not node.hasAttribute("axes"))
    return bool(node.kind() == "onnx::ReduceProd")


def _cannot_be_a_shape(value: Any) -> bool:
    kind = value.type()
    if kind.kind() != "TensorType" or _is_folded_to_another_shape(value.node()):
        return False
    rank = kind.dim()
    if rank != 1:
        return rank is not None and rank > 1
    length = kind.varyingSizes()[0]
    return kind.scalarType() in _FLOAT_TYPES and length is not None and length > _LONGEST_SHAPE


def _type_describes(value: Any, tensor: Any) -> bool:
    """Without the tensor, inference has only the value's type to go by."""
    kind = value.type()
    return bool(
        value.isCompleteTensor()
        and kind.sizes() == list(tensor.shape)
        and kind.dtype() == tensor.dtype
    )


def inert_weights(graph: Any, params: dict[str, Any], candidates: set[str]) -> set[str]:
    """Those of the `candidates` among the graph's `params` that inference does not need."""
    inputs = {value.debugName(): value for value in graph.inputs()}
    weights = {
        name: inputs[name]
        for name in candidates & inputs.keys()
        if _type_describes(inputs[name], params[name])
    }
    if not weights:
        return set()
    unknowable = dict(flood((inputs[name] for name in inputs.keys() - params.keys()), _consumers))
    sources: dict[int, list[Any]] = {}

    def foldable_consumers(value: Any) -> Iterator[Any]:
        for consumer in _consumers(value):
            if consumer.unique() not in unknowable:
                sources.setdefault(consumer.unique(), []).append(value)
                yield consumer

    derived = dict(flood(weights.values(), foldable_consumers))
    suspects = itertools.filterfalse(_cannot_be_a_shape, derived.values())
    needed = dict(flood(suspects, lambda value: sources.get(value.unique(), ())))
    return {name for name, value in weights.items() if value.unique() not in needed}
