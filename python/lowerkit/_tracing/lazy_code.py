"""Puts off writing a GraphModule's Python code until something reads it.

One export makes about twenty modules of the whole graph, and writes and compiles the code of each.
It runs none of them.
"""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.fx import Graph, graph_module
from torch.fx.graph import _PyTreeCodeGen

_FIELDS = ("_code", "_lineno_map", "_prologue_start")
# All through which the code can be reached. Pickling reads the fields straight from the dict.
_ENTRANCES = (*_FIELDS, "forward", "__call__", "__reduce__", "__reduce_package__")
# Functions of torch.export that read `forward` for the names of its parameters alone.
_SIGNATURE_READERS = ("_unlift_exported_program_lifted_states", "_bind_signature_to_inputs")


class _Pending:
    """The code that a module does not have yet."""

    def __init__(self, module: Any, recompile: Callable[[Any], Any]) -> None:
        self.module, self._recompile = module, recompile
        # Stack traces show this numbered name, so it is taken when stock would take it.
        self._file_name = graph_module._loader.cache("", {}, module._graph._co_fields)
        members = vars(type(module))
        self._hidden = {name: members[name] for name in _ENTRANCES if name in members}

    def withdraw(self) -> None:
        for name in _ENTRANCES:
            if not isinstance(vars(type(self.module)).get(name), _Entrance):
                continue
            if name in self._hidden:
                setattr(type(self.module), name, self._hidden[name])
            else:
                delattr(type(self.module), name)

    def write(self) -> None:
        module, loader = self.module, graph_module._loader
        self.withdraw()
        number, origin = loader.next_id, module._graph._co_fields
        module._graph._co_fields = {"co_filename": self._file_name}
        vars(module)["_recompile_submodules"] = list  # each has had its turn
        try:
            self._recompile(module)
        finally:
            del vars(module)["_recompile_submodules"]
            module._graph._co_fields = origin
        if loader.next_id == number + 1:
            loader.next_id = number


def _forward_without_body(module: Any) -> MethodType:
    """It has the signature that the module's own would have."""
    graph = Graph()
    graph._codegen = module._graph._codegen
    for placeholder in module._graph.find_nodes(op="placeholder"):
        graph.node_copy(placeholder)
    code = graph.python_code("self")
    names = dict(code.globals)
    exec(code.src, names)
    return MethodType(names["forward"], module)


class _Entrance:
    """A class attribute that has the code written, and then gives way to the real one."""

    def __init__(self, pending: _Pending, name: str) -> None:
        self.pending, self._name = pending, name

    def __get__(self, module: Any, owner: Any = None) -> Any:
        is_for_signature = sys._getframe(1).f_code.co_name in _SIGNATURE_READERS
        if self._name == "forward" and module is not None and is_for_signature:
            return _forward_without_body(module)
        self.pending.write()
        return getattr(owner if module is None else module, self._name)


def can_wait(module: Any) -> bool:
    """Each GraphModule has a class of its own, unless a subclass has arranged otherwise."""
    return (
        type(module).__qualname__.endswith(".GraphModuleImpl")
        and hasattr(module._graph, "_co_fields")
        and not graph_module.fx_experimental_config.enrich_profiler_metadata
    )


def is_put_off(module: Any) -> bool:
    return isinstance(vars(type(module)).get("_code"), _Entrance)


def write_now(module: Any) -> None:
    if is_put_off(module):
        vars(type(module))["_code"].pending.write()


def forget(module: Any) -> None:
    """Call it before the code is written anew."""
    if is_put_off(module):
        vars(type(module))["_code"].pending.withdraw()


def _copy_specs(module: Any) -> None:
    if isinstance(codegen := module._graph._codegen, _PyTreeCodeGen):
        module._in_spec = codegen.pytree_info.in_spec
        module._out_spec = codegen.pytree_info.out_spec


def put_off(module: Any, recompile: Callable[[Any], Any]) -> None:
    """Does all that `recompile(module)` does, but for the code."""
    pending = _Pending(module, recompile)
    for name in _FIELDS:
        vars(module).pop(name, None)
    for name in _ENTRANCES:
        setattr(type(module), name, _Entrance(pending, name))
    _copy_specs(module)
    module._recompile_submodules()


def keep_waiting(module: Any) -> None:
    """The same for a module whose code is already put off. It takes no new file name."""
    _copy_specs(module)
    for child in module._modules.values():
        # A program has a child for each partition, and is changed once for each.
        if isinstance(child, graph_module.GraphModule) and not _has_nothing_new(child):
            child.recompile()


def _has_nothing_new(module: Any) -> bool:
    has_specs = isinstance(module._graph._codegen, _PyTreeCodeGen)
    return is_put_off(module) and not has_specs and not module._modules
