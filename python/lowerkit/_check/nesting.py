"""Reaches the tensors in nested inputs and outputs, such as tuples, dicts and KV caches."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

SCALARS = bool, int, float
# Objects are entered to this depth. A cache holds its tensors two deep.
DEEPEST_OBJECT = 3


def is_holder(value: object) -> bool:
    """Whether it is a plain object, whose attributes may be tensors."""
    kind = type(value)
    is_library = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return (
        isinstance(getattr(value, "__dict__", None), dict)
        and (not is_library or kind.__name__.endswith("Namespace"))
        and not isinstance(value, type | torch.Tensor | torch.nn.Module)
    )


def _word(key: Any) -> str:
    return str(next(getattr(key, name) for name in ("idx", "key", "name") if hasattr(key, name)))


def _is_opaque(value: object) -> bool:
    """Flattening a registered class needs names for its parts, which not all of them give."""
    node = pytree.SUPPORTED_NODES.get(type(value))
    return node is not None and node.flatten_with_keys_fn is None


def mapped(tree: Any, change: Callable[[str, Any], Any], name: str = "", depth: int = 0) -> Any:
    """A copy of the tree with `change(name, leaf)` for each tensor, number, text and None.

    Names are joined as the default exporter joins them, as in `past_0_keys`.
    """

    def visit(path: Any, leaf: Any) -> Any:
        here = "_".join(filter(None, [name, *map(_word, path)]))
        if isinstance(leaf, torch.Tensor):
            return change(here, leaf)
        if _is_opaque(leaf):
            node = pytree.SUPPORTED_NODES[type(leaf)]
            parts, context = node.flatten_fn(leaf)
            return node.unflatten_fn(mapped(list(parts), change, here, depth), context)
        if isinstance(leaf, Mapping) and hasattr(leaf, "__setitem__"):
            twin: Any = copy.copy(leaf)
            for key, value in mapped(dict(leaf), change, here, depth).items():
                twin[key] = value
            return twin
        if depth < DEEPEST_OBJECT and is_holder(leaf) and _holds_state(leaf, depth):
            twin = copy.copy(leaf)
            for key, value in vars(leaf).items():
                inner = (lambda _, x: x.clone()) if key.startswith("_") else change
                vars(twin)[key] = mapped(value, inner, f"{here}_{key}", depth + 1)
            return twin
        is_plain = leaf is None or isinstance(leaf, (*SCALARS, str))
        return change(here, leaf) if is_plain and not depth else leaf

    return pytree.tree_map_with_path(visit, tree, is_leaf=_is_opaque)


def _holds_state(holder: object, depth: int) -> bool:
    """A cache counts even while it is empty, since a run fills it."""
    return "Cache" in type(holder).__name__ or bool(leaves(vars(holder), depth + 1))


def leaves(tree: Any, depth: int = 0) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def note(name: str, leaf: Any) -> Any:
        found.append((name, leaf))
        return leaf

    mapped(tree, note, "", depth)
    return found


def copied(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


class Inputs:
    """The arguments of one call of a model. Each leaf has a name, after its parameter."""

    def __init__(self, model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        args = tuple(args) if isinstance(args, tuple | list) else (args,)
        parameters = _parameters(model)
        # As in torch.onnx.export, a last dict may hold the keywords.
        if not kwargs and args and type(args[-1]) is dict:
            with contextlib.suppress(TypeError):
                inspect.Signature(parameters).bind(*args[:-1], **args[-1])
                args, kwargs = args[:-1], args[-1]
        self.has_keywords = bool(kwargs)
        self._count = len(args)
        names = [
            x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
        ]
        extra = next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), "args")
        names += (f"{extra}_{at}" for at in range(len(args)))
        self._tree = mapped(dict(zip(names, args, strict=False)) | dict(kwargs or {}), _copy)
        self.values: dict[str, Any] = {}
        self._each(self.values.setdefault)
        self.given_order = list(self.values)
        # The TorchScript exporter follows the signature, and makes inputs of numeric defaults.
        defaults = {x.name: x.default for x in parameters if isinstance(x.default, SCALARS)}
        ordered = dict.fromkeys((*names[: len(args)], *(x.name for x in parameters)))
        self.values = defaults | self.values
        whole = defaults | self._tree
        in_order = {key: whole[key] for key in (*ordered, *whole) if key in whole}
        self.signature_order = [name for name, _ in leaves(in_order) if name in self.values]

    def _each(self, change: Callable[[str, Any], Any]) -> dict[str, Any]:
        seen: set[str] = set()

        def once(name: str, leaf: Any) -> Any:
            while name in seen:  # as for `x[0]` beside `x_0`
                name += "_"
            seen.add(name)
            return change(name, leaf)

        tree: dict[str, Any] = mapped(self._tree, once)
        return tree

    def call(self, changes: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """New arguments for the model, which it may write to."""
        items = list(self._each(lambda name, leaf: copied(changes.get(name, leaf))).items())
        return [value for _, value in items[: self._count]], dict(items[self._count :])


def _copy(_: str, leaf: Any) -> Any:
    return copied(leaf)


def _parameters(model: Any) -> list[inspect.Parameter]:
    forward = getattr(model, "forward", model)
    if schema := getattr(forward, "schema", None):  # of TorchScript
        names = [each.name for each in schema.arguments if each.name != "self"]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return [inspect.Parameter(x, kind, default=None) for x in names if x.isidentifier()]
    try:
        return list(inspect.signature(forward).parameters.values())
    except (TypeError, ValueError):
        return []
