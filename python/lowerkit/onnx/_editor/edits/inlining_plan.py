"""Works out what inlining would make of a model, and refuses it before anything has changed."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence

import onnx.defs
from onnx import AttributeProto, NodeProto

from lowerkit.onnx._editor.edits.scopes import Namespace
from lowerkit.onnx._file import protos
from lowerkit.onnx._file.protos import Key

MOST_NODES = 1_000_000
MOST_BYTES = 2**31 - 1


@dataclasses.dataclass
class _Extent:
    """The number, bytes and nesting depth of some nodes, once their calls are inlined."""

    nodes: int = 0
    size: int = 0
    depth: int = 0
    # How often each attribute of the function around them is used, and how deep at most.
    references: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    depths: dict[str, int] = dataclasses.field(default_factory=dict)

    def add(self, other: "_Extent", times: int, depth: int) -> None:
        self.nodes += times * other.nodes
        self.size += times * other.size
        self.depth = max(self.depth, depth + other.depth)
        for name, count in other.references.items():
            self.references[name] += times * count
            self.depths[name] = max(self.depths.get(name, 0), depth + other.depths[name])


class _Forecast:
    def __init__(self, label: str, targets: dict[Key, Namespace]) -> None:
        self._label = label
        self._targets = targets
        self._bodies: dict[Key, _Extent] = {}
        self._nodes = self._size = 0

    def _of_attribute(self, attribute: AttributeProto) -> _Extent:
        extent = _Extent()
        if name := attribute.ref_attr_name:
            extent.references[name], extent.depths[name] = 1, 0
        for graph in protos.graphs_in([attribute]):
            extent.add(self._of_nodes(graph.node), 1, 1)
        return extent

    def _of_call(self, call: NodeProto, key: Key) -> _Extent:
        body = self._bodies[key]
        extent = _Extent(body.nodes, body.size, body.depth)
        available = (*self._targets[key].owner.attribute_proto, *call.attribute)
        for name, attribute in {attribute.name: attribute for attribute in available}.items():
            given = self._of_attribute(attribute)
            given.size += attribute.ByteSize()
            if times := body.references[name]:
                extent.add(given, times, body.depths[name])
        self._nodes += extent.nodes
        self._size += extent.size
        if self._nodes > MOST_NODES or self._size > MOST_BYTES:
            limit = f"{MOST_NODES:,} nodes" if self._nodes > MOST_NODES else "2 GiB"
            raise ValueError(f"inlining {self._label} would add more than {limit}")
        return extent

    def _of_nodes(self, nodes: Iterable[NodeProto]) -> _Extent:
        extent = _Extent()
        for node in nodes:
            if (key := protos.called_by(node)) in self._targets:
                extent.add(self._of_call(node, key), 1, 0)
                continue
            extent.nodes += 1
            for attribute in node.attribute[:]:
                if attribute.ref_attr_name or attribute.type in protos.GRAPH_TYPES:
                    extent.add(self._of_attribute(attribute), 1, 0)
        return extent

    def check(self, space: Namespace) -> None:
        attached = [scope for scope in space.root.children if scope.holder is None]
        extent, *others = (self._of_nodes(scope.nodes) for scope in (space.root, *attached))
        if max(part.depth for part in (extent, *others)) > protos.DEEPEST_NESTING:
            raise ValueError(
                f"inlining {self._label} would nest subgraphs more than "
                f"{protos.DEEPEST_NESTING} deep"
            )
        if space.function and protos.key_of(space.function) in self._targets:
            extent.size += space.owner.ByteSize()
            self._bodies[protos.key_of(space.owner)] = extent


@functools.lru_cache(maxsize=4096)
def _definition(domain: str, op_type: str, version: int) -> int | None:
    """The opset in which the operator last changed."""
    try:
        return int(onnx.defs.get_schema(op_type, version, domain).since_version)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _new_imports(
    label: str, spaces: Sequence[Namespace], targets: dict[Key, Namespace]
) -> dict[Namespace, dict[str, int]]:
    operators: dict[Namespace, set[tuple[str, str, int]]] = {}
    added: dict[Namespace, dict[str, int]] = {}
    for space in spaces:
        own, added[space] = protos.opsets_of(space.owner), {}
        keys = {key for scope in space.scopes for key in scope.callees}
        callees = {key for key in keys if key in targets}
        operators[space] = set().union(*(operators[targets[key]] for key in callees))
        for domain, op_type, version in sorted(operators[space], key=repr):
            there = own[domain] if domain in own else added[space].setdefault(domain, version)
            if _definition(domain, op_type, there) != _definition(domain, op_type, version):
                raise ValueError(
                    f"cannot inline {label}: its {op_type!r} is of opset {version}, "
                    f"and means something else in the caller's opset {there}"
                )
        if space.function and protos.key_of(space.function) in targets:
            operators[space] |= {(d, op, own[d]) for d, op, _ in keys - callees if d in own}
    return added


def plan(
    label: str, spaces: Sequence[Namespace], targets: dict[Key, Namespace]
) -> dict[Namespace, dict[str, int]]:
    """The opsets that each namespace must import. `spaces` has callees before their callers."""
    forecast = _Forecast(label, targets)
    for space in spaces:
        forecast.check(space)
    return _new_imports(label, spaces, targets)
