"""Reads the annotations of a schema's class once, and not for each field that is serialized."""

import functools
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, this_thread


def install(host: ModuleType, patch: Patch) -> None:
    def build(stock: Stock) -> Stock:
        def new_table() -> Stock:
            return functools.cache(stock)

        def get_type_hints(kind: Any, /, *rest: Any, **options: Any) -> Any:
            if (scope := this_thread.scope) is None or rest or options:
                return stock(kind, *rest, **options)
            patch.count_step()
            return scope[new_table](kind)

        return get_type_hints

    patch.layer(host, "get_type_hints", build)
