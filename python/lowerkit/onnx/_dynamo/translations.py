"""Translates each distinct call of a graph once. A repeat gets copies of the nodes that it made.

A lowering of torch or onnxscript sees its arguments, the types and shapes of the values among them,
and the graph's pool of constants. The first two are the key. The pool only grows, so a repeat finds
there each constant that the first call found or added.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from torch.onnx._internal.exporter._tensors import SymbolicTensor

from lowerkit._tracing.unrepeatable import Notices, UnrepeatableError
from lowerkit.onnx._dynamo.ir_objects import Recipe, value_key

_LIBRARIES = ("onnxscript.function_libs.torch_lib.ops.", "torch.onnx._internal.exporter._torchlib.")
_SIMPLE = frozenset([bool, str, type(None), ir.DataType])


def _is_stocks(lowering: Any) -> bool:
    """Whether torch or onnxscript wrote it. A wrapper copies names, and not globals."""
    members = getattr(lowering, "__dict__", {})
    is_onnxscripts = type(lowering).__module__.startswith(("onnxscript.", "lowerkit."))
    function = (members.get("func") or members.get("function")) if is_onnxscripts else lowering
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(_LIBRARIES)


def _describe(items: Any, key: list[Any], inputs: dict[Any, int]) -> None:
    for item in items:
        kind = type(item)
        if kind is SymbolicTensor or kind is ir.Value:
            if (described := value_key(item)) is None:
                raise UnrepeatableError("an input is a constant or a sequence")
            key += kind, described, inputs.setdefault(item, len(inputs))
        elif kind is int:
            key.append(item)
        elif kind is list or kind is tuple:
            key += kind, len(item)
            _describe(item, key, inputs)
        elif kind in _SIMPLE:
            key += kind, item
        elif kind is float and item == item:
            key += kind, item.hex()  # 0.0 equals -0.0
        else:
            raise UnrepeatableError("an argument is a subgraph, a NaN or a rare object")


@dataclasses.dataclass(slots=True)
class _Translation:
    recipe: Recipe
    results: list[int]
    container: Any  # the class of the results, or None for a single value
    functions: dict[Any, Any]


class _StandIn:
    def __init__(self, lowering: Any, call: Callable[..., Any]) -> None:
        self._lowering, self._call = lowering, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._lowering, args, kwargs)

    def __repr__(self) -> str:
        return repr(self._lowering)  # the exporter's errors name it


class Translations:
    """Those of one export. `replayed()` and `declined(reason)` count the calls."""

    def __init__(
        self, exporter: Any, replayed: Callable[[], None], declined: Callable[[str], None]
    ) -> None:
        self._exporter, self._replayed, self._declined = exporter, replayed, declined
        self._stand_ins: dict[int, _StandIn] = {}
        self._pool: dict[Any, Any] | None = None
        self._known: dict[tuple[Any, ...], _Translation | str] = {}

    def stand_in(self, lowering: Any) -> Any:
        """What the exporter calls in place of the lowering that it has chosen."""
        if (found := self._stand_ins.get(id(lowering))) is None:
            if not _is_stocks(lowering):
                self._declined("the lowering is a custom one")
                return lowering
            found = self._stand_ins[id(lowering)] = _StandIn(lowering, self._call)
        return found

    def _call(self, lowering: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._exporter.current_tracer
        if recorder.constant_farm is not self._pool:  # each subgraph has its own
            self._pool, self._known = recorder.constant_farm, {}
        parts: list[Any] = [lowering, len(args)]
        numbered: dict[Any, int] = {}
        try:
            _describe(args, parts, numbered)
            if kwargs:
                parts += kwargs
                _describe(kwargs.values(), parts, numbered)
        except UnrepeatableError as error:
            known: _Translation | str | None = str(error)
        else:
            known = self._known.get(key := tuple(parts))
        values = [*numbered]
        if isinstance(known, _Translation):
            self._replayed()
            known.recipe.make(values, recorder.nodes)
            if known.functions:
                recorder.functions.update(known.functions)
            if known.container is None:
                return values[known.results[0]]
            return known.container(map(values.__getitem__, known.results))
        if known is not None:
            self._declined(known)
            return lowering(*args, **kwargs)

        before, pooled = _states(values), len(recorder.constant_farm)
        with Notices() as notices:
            result = lowering(*args, **kwargs)
        try:
            if notices.count:
                self._declined("the lowering warns or logs")
            elif _states(values) != before:
                raise UnrepeatableError("the lowering changes an input")
            else:
                self._known[key] = _recorded(recorder, values, pooled, result)
        except UnrepeatableError as error:
            self._known[key] = str(error)
            self._declined(str(error))
        return result


def _states(values: list[Any]) -> list[Any]:
    return [(value_key(value), value.name, dict(value._metadata_props or ())) for value in values]


def _recorded(recorder: Any, inputs: list[Any], pooled: int, result: Any) -> _Translation:
    pool = recorder.constant_farm
    for (constant, _), _ in zip(reversed(pool), range(len(pool) - pooled), strict=False):
        if any(x != x for x in (constant if isinstance(constant, tuple) else [constant])):
            raise UnrepeatableError("the result has a NaN, which the pool never finds again")
    container = type(result) if type(result) in (list, tuple) else None
    results = [result] if container is None else result
    used = {id(value) for node in recorder.nodes for value in node.inputs}
    shared = [value for value in pool.values() if id(value) in used]
    makers = {value.producer() for value in shared}
    recipe = Recipe((node for node in recorder.nodes if node not in makers), inputs, shared)
    return _Translation(recipe, recipe.numbers_of(results), container, dict(recorder.functions))
