"""Hooks on onnx's own functions, for whoever calls them."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, this_thread


def serve(patch: Patch, owner: Any, name: str, ours: str) -> None:
    """Calls of `owner.name` become `ours(stock, ...)`, with each argument by its name.

    `ours` is "module.function" in `lowerkit.onnx._io`, which `import onnx` need not wait for.
    """
    signature = inspect.signature(getattr(owner, name))
    module, function = f"lowerkit.onnx._io.{ours}".rsplit(".", 1)

    def call(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        try:
            named = signature.bind(*args, **kwargs).arguments
        except TypeError:
            named = None
        # What an exporter hands over while it runs has no weights, or is a scratch file.
        if named is None or this_thread.scope is not None:
            return stock(*args, **kwargs)
        from lowerkit.onnx._io.outline import DoneByStockError, LeftToStockError, NoGainError

        count: Callable[[], object] = patch.count_call
        try:
            return getattr(importlib.import_module(module), function)(stock, **named)
        except LeftToStockError as error:
            is_usual = isinstance(error, NoGainError)
            counter = patch.count_skipped_step if is_usual else patch.count_fallback
            count = functools.partial(counter, str(error))
            if isinstance(error, DoneByStockError):
                return None
        finally:
            count()
        return stock(*args, **kwargs)

    patch.wrap(owner, name, call, everywhere=True)


def require_protobuf() -> None:
    """Before 4.21 it cannot say whether a message has unknown fields, which a copy would lose."""
    importlib.import_module("google.protobuf.unknown_fields")
