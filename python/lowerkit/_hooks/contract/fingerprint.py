"""Checks that stock's code is one that we know, before a hook runs ours in its place.

A check of names and parameters still passes when a release adds a step to a function, and we would
silently skip that step. A fingerprint is a hash of the syntax tree. It leaves out comments,
docstrings, annotations and layout, and is the same on every version of Python.
"""

import ast
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from lowerkit._collector import collector_paused
from lowerkit._hooks.contract.checks import UnknownHostError

_IGNORED_FIELDS = frozenset(
    ["annotation", "returns", "type_comment", "type_ignores", "kind", "ctx"]
)


def _is_inert(node: object) -> bool:
    """Whether it is a docstring, or another constant that stands alone."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _describe(node: object) -> str:
    if isinstance(node, list):
        return ",".join(_describe(item) for item in node if not _is_inert(item))
    if isinstance(node, ast.JoinedStr):  # some versions of Python put empty text into an f-string
        return _describe([part for part in node.values if getattr(part, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    # Empty fields are left out, since newer versions of Python have more of them.
    fields = [(n, v) for n, v in ast.iter_fields(node) if n not in _IGNORED_FIELDS and v != []]
    inside = ";".join(f"{name}={_describe(value)}" for name, value in fields if value is not None)
    return f"{type(node).__name__}({inside})"


def parsed(code: Any) -> ast.AST:
    source = inspect.getsource(code)
    if inspect.ismodule(code):
        return ast.parse(source)
    # A method is indented, and dedenting would change its strings that span lines.
    is_indented = source[0].isspace()
    first: Any = ast.parse(f"if 1:\n{source}" if is_indented else source).body[0]
    definition: ast.AST = first.body[0] if is_indented else first
    return definition


@functools.cache
def _description(code: Any) -> str:
    """The tree itself is not kept: its many objects would bring on a full garbage collection."""
    with collector_paused():
        return _describe(parsed(code))


def digest(found: Mapping[str, Any]) -> str:
    """The fingerprint of what `definitions` has found."""
    descriptions = []
    for name, code in found.items():
        try:
            descriptions.append(_description(code))
        except (OSError, TypeError, SyntaxError) as error:
            raise UnknownHostError(f"cannot read the source of {name}: {error}") from None
    return hashlib.sha256(",".join(descriptions).encode()).hexdigest()[:10]


def _definition(host: ModuleType, name: str, found: Any) -> Any:
    """Looks through the host's own decorators and our wrappers, and through nobody else's."""
    trusted = {host.__name__.partition(".")[0], "lowerkit", *sys.stdlib_module_names}
    while not (inspect.isclass(found) or inspect.ismodule(found)):
        found = found.fget if isinstance(found, property) else getattr(found, "__func__", found)
        home = getattr(found, "__globals__", {}).get("__name__", type(found).__module__)
        if home.partition(".")[0] not in trusted:
            raise UnknownHostError(f"{home} has replaced {name}")
        found = getattr(found, "__wrapped__", None) or found.__code__
        if inspect.iscode(found):
            break
    return found


def definitions(host: ModuleType, names: Iterable[str]) -> dict[str, Any]:
    """The class, or the function's code, for each name. No names stand for the whole module.

    A name may be dotted, and one that this release lacks is passed over.
    """
    found: dict[str, Any] = {}
    for name in names:
        value: Any = host
        for part in name.split("."):
            value = inspect.getattr_static(value, part, None)
        if value is not None:
            found[name] = value
    found = found or {host.__name__: host}
    return {name: _definition(host, name, value) for name, value in found.items()}


def require_fingerprint(host: ModuleType, names: Iterable[str], known: Mapping[str, str]) -> None:
    """The code of these functions and classes of the host must have one of the known fingerprints.

    `known` has the releases that each fingerprint is from. For a new release, `make fingerprints`
    shows how the code differs.
    """
    found = definitions(host, names)
    fingerprint = digest(found)
    if fingerprint not in known:
        what = ", ".join(list(found)[:4]) + (" and others" if len(found) > 4 else "")
        raise UnknownHostError(f"the code of {what} is new to us (fingerprint {fingerprint})")
