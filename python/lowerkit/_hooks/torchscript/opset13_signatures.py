"""Reads the signature of a symbolic function once, not at each call."""

import inspect
import weakref
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, UnknownHostError, attribute
from lowerkit._hooks.torchscript import exporter_module


class _CachingInspect:
    """Stands in for `inspect` where stock reads a function's signature at each call of it."""

    def __init__(self, patch: Patch) -> None:
        self._patch = patch
        self._signatures: weakref.WeakKeyDictionary[Stock, inspect.Signature]
        self._signatures = weakref.WeakKeyDictionary()

    def signature(self, function: Stock, **options: Any) -> inspect.Signature:
        if options or not inspect.isfunction(function):
            return inspect.signature(function, **options)
        if function not in self._signatures:
            self._signatures[function] = inspect.signature(function)
        self._patch.count_step()
        return self._signatures[function]

    def __getattr__(self, name: str) -> Any:
        return getattr(inspect, name)


def install(_: ModuleType, patch: Patch) -> None:
    helpers = exporter_module("symbolic_helper")
    if helpers.inspect is not inspect:
        raise UnknownHostError("another library has replaced the inspect of symbolic_helper")
    patch.put(attribute(helpers, "inspect"), _CachingInspect(patch))
