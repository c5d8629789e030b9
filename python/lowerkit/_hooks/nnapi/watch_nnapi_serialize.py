"""Shows each call of NNAPI's `serialize_model` to the checkers."""

from pathlib import Path
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock
from lowerkit._hooks.contract.entry_points import watch
from lowerkit._verify import outputs
from lowerkit._verify.exports import Export


def save_parts(blob: Any, weights: Any, facts: object, folder: Path) -> None:
    from lowerkit._weights import files, torch_memory

    (folder / "model").write_bytes(blob)
    (folder / "interface").write_text(repr(facts))
    files.write_files({str(folder / "weights"): list(map(torch_memory.as_array, weights))})


def _serialize(stock: Stock, module: Any, inputs: Any, **options: Any) -> Export:
    call = outputs.returned(
        lambda _: stock(module, inputs, **options),
        lambda result, to: save_parts(result[0], result[1], (*result[2:4], result[5]), to),
    )
    return Export("NNAPI", "export", module, inputs, {}, call)


def install(host: ModuleType, patch: Patch) -> None:
    watch(patch, host, "serialize_model", _serialize)
