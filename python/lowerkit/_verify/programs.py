"""Compares two `ExportedProgram`s in all that can be observed, and changes neither."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from lowerkit._verify.facts import Facts, compare
from lowerkit._verify.values import Reader, name_of, resolved

_PROGRAM_PARTS = (
    "graph_signature",
    "module_call_graph",
    "range_constraints",
    "state_dict",
    "constants",
    "example_inputs",
    "verifiers",
)
# What a `ShapeEnv` knows about its symbols, under the names of any release.
_SYMBOL_TABLES = (
    "var_to_range",
    "backed_var_to_val",
    "unbacked_renamings",
    "divisible",
    "size_like",
    "pending_fresh_unbacked_symbols",
)


def differences(ours: Any, stock: Any) -> list[str]:
    """A line for each way in which the programs differ, which names its place."""
    return list(compare(describe(ours), describe(stock)))


def describe_methods(manager: Any) -> Facts:
    """The facts of each program that one of ExecuTorch's managers holds."""
    names = sorted(manager.methods)
    programs = {name: manager.exported_program(name) for name in names}
    return {"methods": {name: describe(x, is_lowered=True) for name, x in programs.items()}}


def describe(program: Any, *, is_lowered: bool = False) -> Facts:
    """The program's facts. They hold no address, so they can be compared across processes."""
    reader = Reader(is_lowered=is_lowered)
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        facts = _module(program.graph_module, reader, "")
        facts["type"] = name_of(type(program))
        for name in _PROGRAM_PARTS:
            facts[name] = reader.read(getattr(program, name, None), name)
        checks = _once(getattr(program, "_guards_code", ()))
        facts["_guards_code"] = reader.read(checks, "_guards_code")
        for at, shape_env in enumerate(list(reader.shape_envs.values())):
            facts[f"shape_env {at}" if at else "shape_env"] = _shape_env(shape_env, reader)
    return facts


def _module(module: Any, reader: Reader, path: str) -> dict[str, Facts]:
    facts: dict[str, Facts] = {}
    if isinstance(module, torch.fx.GraphModule):
        facts |= _graph(module.graph, reader, path)
        facts["code"] = module.code
        facts["forward"] = str(inspect.signature(module.forward))
        facts["meta"] = reader.read(module.meta, f"{path}meta")
    elif type(module).__name__ == "LoweredBackendModule":
        facts |= _delegate(module, reader, path)
    facts["class"] = " < ".join(kind.__name__ for kind in type(module).__mro__)
    facts["training"] = str(module.training)
    tensors = {name: value for name, value in vars(module).items() if torch.is_tensor(value)}
    facts["tensors"] = reader.read(module._parameters | module._buffers | tensors, f"{path}tensors")
    for name, child in module._modules.items():
        facts[f"module {name}"] = "" if child is None else _module(child, reader, f"{path}{name}.")
    return facts


def _delegate(module: Any, reader: Reader, path: str) -> dict[str, Facts]:
    parts = "backend_id", "compile_specs", "processed_bytes", "named_data_store_output", "meta"
    facts = {name: reader.read(getattr(module, name, None), path + name) for name in parts}
    return facts | {"original_module": describe(module.original_module, is_lowered=True)}


def _graph(graph: Any, reader: Reader, path: str) -> dict[str, Facts]:
    names = graph._graph_namespace  # it decides what a later pass's nodes are called
    return {
        "nodes": {node.name: _node(node, reader, path + node.name) for node in graph.nodes},
        "names of erased nodes": reader.text(names._used_names - {n.name for n in graph.nodes}),
        "name counters": {name: str(n) for name, n in sorted(names._base_count.items()) if n},
    }


def _node(node: Any, reader: Reader, place: str) -> Facts:
    return {
        "op": node.op,
        "target": reader.text(node.target),
        "type": reader.text(node.type),
        "args": reader.read(node.args, f"{place} args"),
        "kwargs": reader.read(node.kwargs, f"{place} kwargs"),
        "inputs": reader.text(tuple(node.all_input_nodes)),
        "users": reader.text(tuple(node.users)),
        "same meta as": reader.first_place(node.meta, place),
        "meta": {str(key): _entry(key, value, reader, place) for key, value in node.meta.items()},
    }


def _entry(key: str, value: Any, reader: Reader, node: str) -> Facts:
    if key == "seq_nr":  # it counts all that autograd has ever recorded on this thread
        first = reader.first_place(value, node, (key, value))
        return "" if reader.is_lowered else f"that of {first}"  # a kept result records nothing
    place = f"{node} {key}"
    facts = reader.read(value, place)
    if isinstance(value, list | dict) and isinstance(facts, dict):  # a pass may change it in place
        facts["same object as"] = reader.first_place(value, place)
    return facts


def _once(guards: Iterable[Any]) -> list[Any]:
    """torch adds some guards again whenever a cache of 256 questions has forgotten them."""
    return list(dict.fromkeys(guards))


def _shape_env(shape_env: Any, reader: Reader) -> Facts:
    replacements = {symbol: resolved(symbol, shape_env) for symbol in shape_env.replacements}
    asserts = shape_env.deferred_runtime_asserts
    tables = {
        "guards": _once(guard.expr for guard in shape_env.guards),
        "replacements": replacements,
        "runtime asserts": {symbol: [each.expr for each in asserts[symbol]] for symbol in asserts},
        **{name: getattr(shape_env, name, None) for name in _SYMBOL_TABLES},
    }
    return {name: reader.read(table, name) for name, table in tables.items()}
