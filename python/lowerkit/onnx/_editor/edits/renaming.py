"""Gives values new names."""

from collections.abc import Mapping

from onnx import ModelProto

from lowerkit.onnx._editor.edits.scopes import Namespace, Scope


def _check_distinct(wishes: Mapping[Scope, Mapping[str, str]]) -> None:
    holders: dict[Scope, dict[str, str]] = {}
    for scope, renames in wishes.items():
        holders[scope] = {}
        for old, new in renames.items():
            if not new:
                raise ValueError(f"cannot rename {old!r}: the new name is empty")
            for other in (scope, *scope.around()):
                if (rival := holders[other].get(new, old)) != old:
                    raise ValueError(f"cannot rename both {rival!r} and {old!r} to {new!r}")
            holders[scope][new] = old


def rename_in(space: Namespace, mapping: Mapping[str, str]) -> None:
    """Renames the values of one namespace all at once, so two names can be swapped."""
    root = space.root
    wishes = {
        scope: {name: mapping[name] for name in scope.definitions if name in mapping}
        for scope in space.scopes
    }
    _check_distinct(wishes)
    wanted = {new: old for renames in wishes.values() for old, new in renames.items()}
    for new, old in wanted.items():
        is_public = new in root.inputs or new in root.outputs
        if is_public and new in root.definitions and new not in mapping:
            raise ValueError(
                f"cannot rename {old!r} to {new!r}: an input or output of the model has that name"
            )
    # A caller that has removed a node may be mending the names that it left dangling.
    dangling = [n for n in mapping if n not in root.definitions and n in root.uses]
    root.new_names |= {name: mapping[name] for name in dangling}
    for scope, renames in wishes.items():
        scope.new_names |= renames
    for scope in space.scopes:
        for name in [n for n in scope.definitions if n in wanted and n not in mapping]:
            scope.move_aside(name)
    space.commit()


def rename(model: ModelProto, mapping: Mapping[str, str]) -> None:
    for new in mapping.values():
        if not isinstance(new, str):
            raise TypeError(f"a new name must be a string, not {type(new).__name__}")
        new.encode()  # protobuf would refuse a lone surrogate halfway through
    rename_in(Namespace(model), {old: new for old, new in mapping.items() if old})
