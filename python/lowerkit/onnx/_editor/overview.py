"""The facts that `lowerkit info` shows, as plain data and as text."""

import collections
import os
from collections.abc import Iterator
from typing import Any

from onnx import ModelProto, TensorProto, TypeProto

from lowerkit._wording import columns, counted
from lowerkit.onnx._editor.storage import loading, weights
from lowerkit.onnx._file import elements, protos
from lowerkit.onnx._file.destination import find_data_file

Facts = dict[str, Any]

_MOST_TENSORS = 10
_CONTAINERS = {"sequence_type": "sequence", "optional_type": "optional"}
_RENAMED = {"float": "float32", "double": "float64"}


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _element_name(data_type: int) -> str:
    if data_type not in TensorProto.DataType.values():
        return f"type {data_type}"
    name: str = TensorProto.DataType.Name(data_type).lower()
    return _RENAMED.get(name, name)


def _type_facts(declared: TypeProto) -> Facts:
    kind = declared.WhichOneof("value")
    if kind in _CONTAINERS:
        inner = _type_facts(getattr(declared, kind).elem_type)
        return inner | {"type": f"{_CONTAINERS[kind]}({inner['type']})"}
    if kind == "map_type":
        key, inner = _element_name(declared.map_type.key_type), declared.map_type.value_type
        return {"type": f"map({key}, {_type_facts(inner)['type']})", "shape": None}
    if kind not in ("tensor_type", "sparse_tensor_type"):
        return {"type": kind and kind.removesuffix("_type"), "shape": None}
    tensor = getattr(declared, kind)
    sizes = [
        d.dim_value if d.HasField("dim_value") else _text(d.dim_param) or None
        for d in tensor.shape.dim
    ]
    return {
        "type": _element_name(tensor.elem_type),
        "shape": sizes if tensor.HasField("shape") else None,
    }


def _declaration(info: Any) -> Facts:
    return {"name": _text(info.name), **_type_facts(info.type)}


def _bytes_of(tensor: TensorProto) -> int:
    size = elements.raw_size(tensor.data_type, tensor.dims[:])
    return sum(map(len, tensor.string_data)) if size is None else size


def _tensor_facts(tensor: TensorProto, name: str | bytes) -> Facts:
    return {"name": _text(name), "type": _element_name(tensor.data_type), "shape": tensor.dims[:]}


def _weight_facts(model: ModelProto, path: str) -> Facts:
    by_type: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    in_files: collections.Counter[str] = collections.Counter()
    sized = [(_bytes_of(tensor), tensor) for tensor, _ in protos.all_tensors(model)]
    for size, tensor in sized:
        counts = by_type[tensor.data_type]
        counts["tensors"] += 1
        counts["values"] += max(protos.element_count(tensor), 0)
        counts["bytes"] += size
        if tensor.data_location == TensorProto.EXTERNAL:
            in_files[_text(getattr(weights.location_entry(tensor), "value", ""))] += 1
    largest = sorted(sized, key=lambda entry: -entry[0])[:_MOST_TENSORS]
    # A Constant's tensor is known by the name of the node's result.
    results: dict[int, str] = {}
    if not all(tensor.name for _, tensor in largest):
        constants = (n for n in protos.all_nodes(model) if n.op_type == "Constant" and n.output)
        results = {id(each.t): node.output[0] for node in constants for each in node.attribute[:]}
    ranked = sorted(by_type.items(), key=lambda entry: -entry[1]["bytes"])
    return {
        "weights": {_element_name(data_type): dict(counts) for data_type, counts in ranked},
        "largest_tensors": [
            _tensor_facts(tensor, tensor.name or results.get(id(tensor), "")) | {"bytes": size}
            for size, tensor in largest
        ],
        "data_files": [
            {"location": location, "bytes": _size_of_data_file(path, location), "tensors": count}
            for location, count in in_files.items()
        ],
    }


def _size_of_data_file(model: str, location: str) -> int | None:
    try:
        return os.path.getsize(find_data_file(model, location))
    except (OSError, ValueError):
        return None


def _values(model: ModelProto) -> Iterator[Facts]:
    graph = model.graph
    declared = {info.name: info.type for info in (*graph.value_info, *graph.output)}
    given = {tensor.name for tensor in graph.initializer}
    for info in graph.input:
        if info.name not in given:
            yield _declaration(info) | {"from": "input", "node": None}
    for tensor in graph.initializer:
        yield _tensor_facts(tensor, tensor.name) | {"from": "initializer", "node": None}
    unknown = {"type": None, "shape": None}
    for node in graph.node:
        for name in filter(None, node.output[:]):
            known = _type_facts(declared[name]) if name in declared else unknown
            maker = {"from": _text(node.op_type), "node": _text(node.name) or None}
            yield {"name": _text(name), **known, **maker}


def facts_of(path: str, *, lists_values: bool) -> Facts:
    model = loading.load_structure(path)
    graph, given = model.graph, {tensor.name for tensor in model.graph.initializer}
    kinds = collections.Counter((node.domain, node.op_type) for node in protos.all_nodes(model))
    operators: collections.Counter[str] = collections.Counter()
    for (domain, op_type), count in kinds.items():
        prefix = "" if domain in protos.STANDARD_DOMAINS else f"{_text(domain)}."
        operators[prefix + _text(op_type)] += count
    facts = {
        "path": path,
        "bytes": os.path.getsize(path),
        "ir_version": model.ir_version,
        "producer": f"{_text(model.producer_name)} {_text(model.producer_version)}".strip(),
        "opsets": {_text(name) or "ai.onnx": v for name, v in protos.opsets_of(model).items()},
        "inputs": [_declaration(info) for info in graph.input if info.name not in given],
        "outputs": list(map(_declaration, graph.output)),
        "nodes": kinds.total(),
        "functions": len(model.functions),
        "operators": dict(operators.most_common()),
        **_weight_facts(model, path),
    }
    return facts | ({"values": list(_values(model))} if lists_values else {})


def _size(count: int | None) -> str:
    if count is None:
        return "missing"
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return counted(count, "byte")


def _typed(entry: Facts) -> list[str]:
    sizes = ", ".join("?" if size is None else str(size) for size in entry["shape"] or ())
    return [entry["name"], entry["type"] or "", "" if entry["shape"] is None else f"[{sizes}]"]


def lines(facts: Facts) -> Iterator[str]:
    maker = facts["producer"] and f", made by {facts['producer']}"
    yield f"{facts['path']}: {_size(facts['bytes'])}, IR version {facts['ir_version']}{maker}"
    yield "Opsets: " + ", ".join(f"{name} {version}" for name, version in facts["opsets"].items())
    functions = f", {counted(facts['functions'], 'function')}" if facts["functions"] else ""
    weights_by_type = [
        [name, counted(n["tensors"], "tensor"), counted(n["values"], "value"), _size(n["bytes"])]
        for name, n in facts["weights"].items()
    ]
    files = [
        [f["location"], counted(f["tensors"], "tensor"), _size(f["bytes"])]
        for f in facts["data_files"]
    ]
    values = [[*_typed(v), v["from"], v["node"] or ""] for v in facts.get("values", ())]
    for title, rows, sides in (
        ("Inputs", list(map(_typed, facts["inputs"])), "<<<"),
        ("Outputs", list(map(_typed, facts["outputs"])), "<<<"),
        (
            f"Operators ({counted(facts['nodes'], 'node')}{functions})",
            [[name, f"{count:,}"] for name, count in facts["operators"].items()],
            "<",
        ),
        ("Weights and constants", weights_by_type, "<"),
        (
            "Largest tensors",
            [[*_typed(t), _size(t["bytes"])] for t in facts["largest_tensors"]],
            "<<<",
        ),
        ("Data files", files, "<"),
        ("Values, each with the node that gives it", values, "<<<<<"),
    ):
        if rows:
            yield from ("", title, *columns(rows, sides))
