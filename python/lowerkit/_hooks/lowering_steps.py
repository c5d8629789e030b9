"""What hooks do at the functions through which users quantize and lower a program."""

from collections.abc import Iterator
from typing import Any

import torch

from lowerkit._frames import as_if_direct
from lowerkit._hooks.contract import Patch, Stock, export_scope, this_thread
from lowerkit._hooks.contract.chain import Rank
from lowerkit._hooks.contract.phases import listeners, phase, timed_pass
from lowerkit._tracing import lazy_code


class _Lowering:
    """It is in the scope while a step runs."""


def is_lowering() -> bool:
    return this_thread.scope is not None and _Lowering in this_thread.scope


def _modules_in(item: Any) -> Iterator[torch.nn.Module]:
    """Those that a user reaches from a step's argument or result, but for the delegates' own."""
    if isinstance(item, torch.export.ExportedProgram):
        yield from item.graph_module.modules()
    elif isinstance(item, torch.fx.GraphModule):
        yield from item.modules()
    elif isinstance(item, dict):
        for value in item.values():
            yield from _modules_in(value)
    elif type(item).__module__.startswith("executorch."):
        for name in "_edge_programs", "_execution_programs":
            yield from _modules_in(getattr(item, name, None))


def write_code_of(*items: Any) -> None:
    for item in items:
        for module in _modules_in(item):
            lazy_code.write_now(module)


def open_lowering_in(patch: Patch, owner: Any, name: str, *, everywhere: bool = False) -> None:
    """Each call of `owner.name` runs inside the export scope, as a phase of that name."""

    def serve(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        with phase(name), export_scope() as scope:
            if _Lowering in scope:
                return as_if_direct(stock)(*args, **kwargs)
            scope.table(_Lowering)
            try:
                result = as_if_direct(stock)(*args, **kwargs)
            finally:
                del scope[_Lowering]
            write_code_of(result, *args, *kwargs.values())
            patch.count_call()
        return result

    patch.wrap(owner, name, serve, everywhere=everywhere)


def time_passes_of(patch: Patch, kind: type) -> None:
    """Each call of an instance counts under the name of its class."""

    def serve(stock: Stock, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (listeners and is_lowering()):
            return stock(self, *args, **kwargs)
        patch.count_step()
        with timed_pass(type(self).__name__):
            return stock(self, *args, **kwargs)

    patch.wrap(kind, "__call__", serve, rank=Rank.TIMES)
