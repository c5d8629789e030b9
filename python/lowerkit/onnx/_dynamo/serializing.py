"""Fills a GraphProto from bytes that C encodes, where stock sets each field from Python."""

from collections.abc import Iterator
from typing import Any

from lowerkit import _C
from lowerkit.onnx._dynamo.ir_objects import HOST
from lowerkit.onnx._dynamo.sieve import Sieve


def with_plain_nodes_written(proto: Any, graph: Any) -> Sieve:
    """Shows stock the nodes that C leaves, each once those before it are in the proto."""

    def others() -> Iterator[Any]:
        nodes, start = tuple(graph), 0
        while start < len(nodes):
            fields, stop = _C.ir_graph_nodes(HOST, nodes, start)
            if stop > start:
                proto.MergeFromString(fields)
                start = stop
            else:
                yield nodes[start]
                start += 1

    return Sieve(graph, others())


def write_value(proto: Any, value: Any) -> bool:
    """Fills an empty ValueInfoProto, if the value is a plain one."""
    fields = _C.ir_value_info(HOST, value)
    if fields is not None:
        proto.MergeFromString(fields)
    return fields is not None
