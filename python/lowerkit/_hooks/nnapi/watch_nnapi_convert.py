"""Shows each call of `convert_model_to_nnapi` to the checkers."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock
from lowerkit._hooks.contract.entry_points import watch
from lowerkit._hooks.nnapi.watch_nnapi_serialize import save_parts
from lowerkit._verify import outputs
from lowerkit._verify.exports import Export


def _convert(
    stock: Stock, model: Any, inputs: Any, serializer: Any = None, *args: Any, **kwargs: Any
) -> Export | None:
    if serializer is not None:  # the script has chosen, and stock's repeat would use the same one
        return None
    call = outputs.returned(
        lambda _: stock(model, inputs, serializer, *args, **kwargs),
        lambda result, to: save_parts(result[1].numpy(), result[2], result[3:], to),
    )
    return Export("NNAPI", "export", model, inputs, {}, call)


def install(host: ModuleType, patch: Patch) -> None:
    watch(patch, host, "process_for_nnapi", _convert)
