"""Spares onnx_ir's passes the nodes on which they have nothing to do, or one plain thing."""

from collections.abc import Callable, Iterator
from typing import Any

import onnx

from lowerkit.onnx._dynamo import ir_edits
from lowerkit.onnx._dynamo.ir_objects import GRAPH_KINDS, has_subgraph
from lowerkit.onnx._dynamo.sieve import Sieve


class _RequiredOutputs(dict[tuple[str, str], bool]):
    """Whether an operator is known to have no optional output."""

    def __init__(self, version: int | None) -> None:
        self._version = version

    def __missing__(self, key: tuple[str, str]) -> bool:
        domain, operator = key
        if self._version is None:
            return True
        try:
            outputs = onnx.defs.get_schema(operator, self._version, domain).outputs
        except onnx.defs.SchemaError:
            self[key] = False
        else:
            optional = onnx.defs.OpSchema.FormalParameterOption.Optional
            self[key] = all(output.option != optional for output in outputs)
        return self[key]


def remove_unused_nodes(graph: Any, version: int | None, by_stock: Callable[[Any], int]) -> int:
    """Stock gets the nodes with subgraphs, and those whose inputs or outputs it may trim."""
    removed, has_only_required = 0, _RequiredOutputs(version)

    def others() -> Iterator[Any]:
        nonlocal removed
        for node in reversed(graph):
            outputs, inputs = node._outputs, node._inputs
            if not (outputs and outputs[0]._uses) and ir_edits.is_unused(node):
                if node.device_configurations:
                    yield node
                else:
                    ir_edits.remove(node)
                    removed += 1
            elif (
                (inputs and inputs[-1] is None)
                or not has_only_required[node._domain, node._op_type]
                or has_subgraph(node)
            ):
                yield node

    return by_stock(Sieve(graph, others())) + removed


def to_convert(graph: Any, converter: Any, adapters: Any) -> Sieve:
    """A node whose operator has no adapter on the way to the target only gets the new version."""
    target, known = converter._target_version, dict[tuple[str, int], bool]()

    def others() -> Iterator[Any]:
        for node in graph:
            key = operator, version = node._op_type, node._version or converter._default_onnx_opset
            if (is_same := known.get(key)) is None:
                is_same = known[key] = version is not None and version <= target
                for step in range(version, target) if is_same else ():
                    if adapters.lookup_adapters("", operator, step, True) is not None:
                        is_same = known[key] = False
            for attribute in node._attributes.data.values():
                if attribute._type in GRAPH_KINDS or attribute._ref_attr_name is not None:
                    is_same = False
            if node._domain or not is_same:
                yield node
            elif version < target:
                node._version = target

    return Sieve(graph, others())
