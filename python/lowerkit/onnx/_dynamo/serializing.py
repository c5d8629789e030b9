"""Fills a GraphProto from bytes that C encodes, where stock sets each field from Python."""

from collections.abc import Iterator
from typing import Any

from lowerkit import _C
from lowerkit.onnx._dynamo.ir_objects import HOST
from lowerkit.onnx._dynamo.sieve import Sieve

# Initializers go into the proto this many at a time.
_RUN = 512


class _Initializers:
    """Shows stock the initializers that C leaves, each once those before it are in the proto."""

    def __init__(self, proto: Any, graph: Any) -> None:
        self._proto, self._graph = proto, graph

    def __contains__(self, name: str) -> bool:
        return name in self._graph.initializers

    def __len__(self) -> int:
        return len(self._graph.initializers)

    def values(self) -> Iterator[Any]:
        # Imported late, because `import onnx_ir` imports this module, and needs no torch.
        from lowerkit.onnx._dynamo.ir_payloads import tiny_array

        inputs, run = {value.name for value in self._graph.inputs}, []
        for value in self._graph.initializers.data.values():
            fields, tensor = None, value._const_value
            if (array := tiny_array(tensor)) is not None:
                tensor._name = value._name
                fields = _C.ir_initializer(HOST, value, array, value._name in inputs)
            if fields is not None:
                run.append(fields)
            if run and (fields is None or len(run) == _RUN):
                self._proto.MergeFromString(b"".join(run))
                run.clear()
            if fields is None:
                yield value
        self._proto.MergeFromString(b"".join(run))


def with_plain_parts_written(proto: Any, graph: Any) -> Sieve:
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

    sieve = Sieve(graph, others())
    vars(sieve)["initializers"] = _Initializers(proto, graph)
    return sieve


def write_value(proto: Any, value: Any) -> bool:
    """Fills an empty ValueInfoProto, if the value is a plain one."""
    fields = _C.ir_value_info(HOST, value)
    if fields is not None:
        proto.MergeFromString(fields)
    return fields is not None
