"""Mends the declared types downstream of a computation that is taken out."""

from collections.abc import Iterable, Sequence
from typing import Any

from onnx import TypeProto

from lowerkit.onnx._editor.edits import calls, inference
from lowerkit.onnx._editor.edits.scopes import Cut, Namespace, Scope
from lowerkit.onnx._file import protos
from lowerkit.onnx._file.protos import Key

Stale = dict[Scope, set[str]]


def _any_is_stale(scope: Scope, names: Iterable[str], stale: Stale) -> bool:
    if scope.parent is None:
        return not stale[scope].isdisjoint(names)
    return any(name in stale[scope.home_of(name)] for name in names)


def _loop_controls(scope: Scope) -> list[str]:
    """The names of the counter and the condition, if the scope is a Loop's body.

    Their types never change, and inference may not find them again.
    """
    is_loop = scope.holder is not None and protos.is_standard(scope.holder, "Loop")
    return list(scope.inputs)[:2] if is_loop else []


def _spread(scope: Scope, stale: Stale, changed: set[Key]) -> bool:
    """Mark all that depends on a stale value or a changed function. True if an output does."""
    here = stale[scope]
    columns = scope.nodes, scope.callees, scope.reads, scope.writes
    for node, key, reads, writes in zip(*columns, strict=True):
        is_fed = _any_is_stale(scope, reads, stale)
        is_stale = is_fed or key in changed
        for child in scope.bodies.get(id(node), ()):
            stale[child].update(child.inputs.keys() - _loop_controls(child) if is_fed else ())
            is_stale |= _spread(child, stale, changed)
        if is_stale:
            here.update(filter(None, writes))
    return _any_is_stale(scope, scope.outputs, stale)


def _declarations(scope: Scope) -> list[Any]:
    return [*scope.body.input, *scope.body.value_info, *scope.body.output]


def _inferred(scopes: Sequence[Scope], stale: Stale) -> dict[Scope, dict[str, TypeProto]]:
    light = Namespace(inference.without_weights(scopes[0].space.model))
    for scope, copy in zip(scopes, light.scopes, strict=False):
        for info in _declarations(copy):
            if info.name in stale[scope.home_of(info.name)]:
                info.ClearField("type")
        untyped = [info for info in copy.body.value_info if not info.HasField("type")]
        protos.remove_all(copy.body.value_info, untyped)
    if (inferred := inference.infer(light.model)) is None:
        return {}
    return {
        scope: {i.name: i.type for i in _declarations(copy) if i.type.WhichOneof("value")}
        for scope, copy in zip(scopes, Namespace(inferred).scopes, strict=False)
    }


def _update(declared: TypeProto, inferred: TypeProto | None) -> None:
    """Brings a declared type in line with the inferred one.

    Where a size is not inferred, an old symbol stays and an old number goes.
    """
    old = [dim.dim_param for dim in declared.tensor_type.shape.dim]
    tensor = declared.tensor_type
    if inferred is not None and (
        inferred.tensor_type.HasField("shape")
        or not (inferred.HasField("tensor_type") and declared.HasField("tensor_type"))
    ):
        declared.CopyFrom(inferred)
    else:
        for dim in tensor.shape.dim:
            dim.ClearField("dim_value")
        if inferred is not None and inferred.tensor_type.elem_type:
            tensor.elem_type = inferred.tensor_type.elem_type
    dims = declared.tensor_type.shape.dim
    for axis, dim in enumerate(dims):
        if not dim.WhichOneof("value") or inference.INVENTED_SYMBOL.fullmatch(str(dim.dim_param)):
            dim.ClearField("dim_param")
            if len(old) == len(dims) and old[axis]:
                dim.dim_param = old[axis]


def _mend(scope: Scope, stale: Stale, types: dict[str, TypeProto]) -> None:
    def is_stale(info: Any) -> bool:
        return info.name in stale[scope.home_of(info.name)]

    def has_rank(name: str) -> bool:
        return name in types and types[name].tensor_type.HasField("shape")

    body = scope.body
    protos.remove_all(
        body.value_info, [i for i in body.value_info if is_stale(i) and not has_rank(i.name)]
    )
    for info in filter(is_stale, _declarations(scope)):
        _update(info.type, types.get(info.name))


def _reached(
    spaces: Sequence[Namespace], functions: dict[Key, Namespace], order: Sequence[Key], stale: Stale
) -> set[Namespace]:
    """The functions that hold a stale value, or that may be given one."""
    fed: set[Namespace] = set()
    for space in (spaces[0], *(functions[key] for key in reversed(order))) if functions else ():
        for scope in space.scopes:
            for key, reads in zip(scope.callees, scope.reads, strict=True):
                callee = functions.get(key)
                if callee and (space in fed or _any_is_stale(scope, reads, stale)):
                    fed.add(callee)
    return fed | {s for s in functions.values() if any(stale[scope] for scope in s.scopes)}


def _is_complete(declared: TypeProto) -> bool:
    tensor = declared.tensor_type
    return bool(tensor.HasField("shape")) and all(d.WhichOneof("value") for d in tensor.shape.dim)


def replace_with_identities(spaces: Sequence[Namespace], cuts: Sequence[Cut]) -> None:
    """Make each node an Identity from its source to its result, and keep the types true."""
    functions = calls.by_key(spaces)
    order = calls.callees_first(functions)
    stale: Stale = {scope: set() for space in spaces for scope in space.scopes}
    declared = {(s, i.name): i.type for s in spaces[0].scopes for i in _declarations(s)}
    for scope, _, source, result in cuts:
        given = declared.get((scope.home_of(source), source))
        if given is None or given != declared.get((scope, result)) or not _is_complete(given):
            stale[scope].add(result)
    changed: set[Key] = set()
    for key in order:
        if _spread(functions[key].root, stale, changed):
            changed.add(key)
    _spread(spaces[0].root, stale, changed)
    can_infer = any(stale.values()) and inference.is_affordable(spaces)
    known: dict[Scope, dict[str, TypeProto]] = {scope: {} for scope in stale}
    for scope, node, source, result in cuts:
        scope.make_identity(node, source, result)
        home = scope.home_of(source)
        if (home, source) in declared and source not in stale[home]:
            known[scope][result] = declared[home, source]
    # A function has no one set of types that inference could give it.
    for space in _reached(spaces, functions, order, stale):
        for scope in space.scopes:
            scope.body.ClearField("value_info")
            controls = _loop_controls(scope)
            for info in _declarations(scope) if scope.parent else ():
                if info.name not in controls:
                    info.ClearField("type")
    # The nodes that are now Identities have lost their subgraphs.
    gone = {id(cut.node) for cut in cuts}
    left = [
        scope
        for scope in spaces[0].scopes
        if not any(id(outer.holder) in gone for outer in (scope, *scope.around()))
    ]
    types = _inferred(left, stale) if can_infer else {}
    for scope in left:
        _mend(scope, stale, known[scope] | types.get(scope, {}))
