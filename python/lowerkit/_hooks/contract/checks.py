"""Checks that a host is built the way that a hook expects."""

import inspect
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any


class UnknownHostError(Exception):
    """The host is built in a way that the hook does not know, so the hook declines."""


def require_parameters(function: Callable[..., Any], *names: str, exactly: bool = False) -> None:
    """The function's parameters must begin with these, or be exactly these."""
    found = tuple(inspect.signature(function).parameters)
    if (found if exactly else found[: len(names)]) != names:
        raise UnknownHostError(f"{function.__qualname__} takes {found}, where {names} was expected")


def require_mentions(function: Callable[..., Any], names: Iterable[str]) -> None:
    """The function's code must use each of these globals or attributes."""
    missing = set(names) - set(inspect.unwrap(function).__code__.co_names)
    if missing:
        raise UnknownHostError(
            f"{function.__qualname__} no longer uses {', '.join(sorted(missing))}"
        )


def require_no_other_functions(host: ModuleType, names: Iterable[str]) -> None:
    """Where ours run in place of a module's functions, a new one is a step that we would skip."""
    own = {
        name
        for name, value in vars(host).items()
        if inspect.isfunction(value) and value.__globals__ is vars(host)
    }
    if unknown := own.difference(names):
        raise UnknownHostError(
            f"it has functions that we do not know: {', '.join(sorted(unknown))}"
        )


def require_little_endian() -> None:
    if sys.byteorder != "little":
        raise UnknownHostError("the file format is little-endian, and this machine is not")
