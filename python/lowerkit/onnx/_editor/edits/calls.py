"""Which function a node calls, and which functions call each other."""

import difflib
import graphlib
from collections.abc import Iterable, Sequence

from onnx import ModelProto

from lowerkit.onnx._editor.edits.scopes import Namespace
from lowerkit.onnx._file.protos import Key, key_of

_LONGEST_COMPARED = 200


class NoMatchError(LookupError):
    """A name that an edit was given matches nothing in the model."""

    def __init__(self, what: str, name: str, candidates: Iterable[str]) -> None:
        known = sorted(
            {n for n in candidates if isinstance(n, str) and 0 < len(n) < _LONGEST_COMPARED}
        )
        near = [other for other in known if name.lower() in other.lower()]
        near += difflib.get_close_matches(name[:_LONGEST_COMPARED], known, cutoff=0.5)
        listed = ", ".join(map(repr, list(dict.fromkeys(near or known))[:5]))
        hint = f"near names: {listed}" if near else f"it has {listed or 'none'}"
        more = ", ..." if not near and len(known) > 5 else ""
        super().__init__(f"the model has no {what} {name!r}; {hint}{more}")


def as_names(given: Iterable[str]) -> list[str]:
    """One name, or several."""
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {name!r}")
    return names


def by_key(spaces: Sequence[Namespace]) -> dict[Key, Namespace]:
    return {key_of(space.function): space for space in spaces if space.function}


def calls_in(space: Namespace, functions: dict[Key, Namespace]) -> list[Key]:
    return [key for scope in space.scopes for key in scope.callees if key in functions]


def callees_first(functions: dict[Key, Namespace]) -> list[Key]:
    callees = {key: calls_in(space, functions) for key, space in functions.items()}
    try:
        return list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        cycle = [repr(name) for _, name, _ in reversed(error.args[1])]
        chain = " calls ".join(cycle if len(cycle) <= 6 else [*cycle[:4], "...", cycle[-1]])
        raise ValueError(f"the function {cycle[0]} is recursive: {chain}") from None


def refuse_recursion(model: ModelProto) -> None:
    callees_first(by_key([Namespace(model, function) for function in model.functions]))
