"""Shows each partition that is lowered to TOSA to the checkers."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_parameters
from lowerkit._hooks.contract.entry_points import watch
from lowerkit._verify import outputs
from lowerkit._verify.exports import Export


def _lower(stock: Stock, edge_program: Any, *args: Any, **kwargs: Any) -> Export:
    call = outputs.returned(
        lambda _: stock(edge_program, *args, **kwargs),
        lambda result, folder: (folder / "model.tosa").write_bytes(result.processed_bytes),
    )
    inputs, named_inputs = edge_program.example_inputs or ((), {})
    return Export("TOSA", "export", edge_program, inputs, named_inputs, call)


def install(host: ModuleType, patch: Patch) -> None:
    require_parameters(host.TOSABackend._preprocess, "edge_program")
    watch(patch, host.TOSABackend, "_preprocess", _lower, also_inside="Edge program")
