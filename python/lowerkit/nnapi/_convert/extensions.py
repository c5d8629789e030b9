"""Finds what a user has added to stock's serializer. The lowering in C cannot call it."""

import functools
import inspect
from collections.abc import Iterable
from types import ModuleType
from typing import Any


@functools.cache
def _stock_only_names() -> frozenset[str]:
    try:
        from torch.backends._nnapi.serializer import _NnapiSerializer
    except ImportError:
        return frozenset(["ADDER_MAP", "add_node"])
    names = {name for name in vars(_NnapiSerializer) if not name.startswith("__")}
    return frozenset(names - {"serialize_model"})


def overrides_in(names: Iterable[str]) -> list[str]:
    """Those of the names that are a method or a table which only stock's lowering uses."""
    return sorted(_stock_only_names().intersection(names))


def _is_written_in(host: ModuleType, function: Any, name: str) -> bool:
    """Whether the host's source defines the function under this name.

    It looks at the globals and the code, which functools.wraps does not copy.
    """
    function = getattr(function, "__func__", function)
    return (
        inspect.isfunction(function)
        and function.__globals__ is vars(host)
        and function.__code__.co_name == name
    )


def is_pristine(serializer_class: type[Any], host: ModuleType) -> bool:
    """Whether the class still is as `host`, stock's module, defines it."""
    members = dict(vars(serializer_class))
    adders = members.pop("ADDER_MAP", {}).values()
    return (
        serializer_class.__module__ == host.__name__
        and len(set(map(id, adders))) == len(adders)
        and all(_is_written_in(host, adder, "<lambda>") for adder in adders)
        and all(
            _is_written_in(host, member, name)
            for name, member in members.items()
            if callable(member) or not name.startswith("__")
        )
    )
