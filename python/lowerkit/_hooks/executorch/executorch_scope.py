"""Runs ExecuTorch's lowering steps inside the export scope."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock
from lowerkit._hooks.lowering_steps import open_lowering_in, write_code_of


def _emit(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """The emitter changes a program's outputs, and leaves its code as it was."""
    write_code_of(*args, *kwargs.values())
    return stock(*args, **kwargs)


def install(host: ModuleType, patch: Patch) -> None:
    patch.wrap(host, "emit_program", _emit)
    for name in "to_edge", "to_edge_transform_and_lower", "to_backend":
        open_lowering_in(patch, host, name, everywhere=True)
    for name in "transform", "to_backend", "to_executorch":
        open_lowering_in(patch, host.EdgeProgramManager, name)
