"""What `status()` reports."""

import functools
import importlib.util
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

State = Literal["off", "waiting", "active", "declined"]


class _Status(NamedTuple):
    state: State
    reason: str
    calls: int
    fallbacks: int
    fallback_reasons: dict[str, int]


@functools.cache
def _first_line_of_docstring(module: str) -> str:
    """Read from the source, because importing a hook would import its host."""
    import ast

    spec: Any = importlib.util.find_spec(module)
    docstring = ast.get_docstring(ast.parse(spec.loader.get_source(module) or ""))
    return (docstring or "").partition("\n")[0]


class HookStatus(_Status):
    """One hook, as `status()[target].hooks[name]` gives it.

    Attributes:
        state: "off", "waiting" for its host's import, "active" or "declined".
        reason: Why it is not active.
        calls: How often it has done its work since the process began.
        fallbacks, fallback_reasons: How often it left that to stock, in all and by reason.
        fixes: How often each of its fixes has changed a model, by the fix's name.
        description: What it does, in one line.

    Example:
        >>> hook = lowerkit.status()["onnx"].hooks["onnx_save"]
        >>> hook.state, hook.reason
        ('off', 'not patched')
    """

    fixes: Mapping[str, int] = MappingProxyType({})
    _module = ""

    @property
    def description(self) -> str:
        """What the hook does, in one line."""
        return self._module and _first_line_of_docstring(self._module)


class TargetStatus(_Status):
    """One target, as `status()` gives it. It unpacks into its first five attributes.

    Attributes:
        state: "off", "waiting" for its host's import, "active" or "declined".
        reason: Why it is not active, or else `declined` and `untested` together.
        calls: The calls that it has served since the process began.
        fallbacks, fallback_reasons: The calls that it left to stock, in all and by reason.
        fixes: How often each fix has changed a model, by its name in docs/differences.md.
        declined: Which of its hooks declined and why, or "".
        untested: The hosts whose release was not tested, such as "torch 2.10.0", or "".
        hooks: A `HookStatus` for each of its hooks, by name.

    Example:
        >>> state, reason, calls, fallbacks, reasons = lowerkit.status()["onnx"]
    """

    fixes: Mapping[str, int] = MappingProxyType({})
    declined = ""
    untested = ""
    hooks: Mapping[str, HookStatus] = MappingProxyType({})
