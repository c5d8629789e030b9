"""Keeps a signature's maps of names, which torch builds again for each input that it looks up."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, attribute, require_mentions, this_thread

_MAPS = {
    "inputs_to_parameters": "input_specs",
    "inputs_to_buffers": "input_specs",
    "inputs_to_lifted_tensor_constants": "input_specs",
    "inputs_to_lifted_custom_objs": "input_specs",
    "parameters": "input_specs",
    "buffers": "input_specs",
    "non_persistent_buffers": "input_specs",
    "lifted_tensor_constants": "input_specs",
    "buffers_to_mutate": "output_specs",
}
# Passes change these in place.
_PARTS = ("InputSpec", "OutputSpec", "TensorArgument", "CustomObjArgument")


class _Maps(dict[tuple[str, int], tuple[list[Any], Any]]):
    """By its name and its signature's id, a map and its specs. Each map is immutable."""


def _set_attribute(part: Any, name: str, value: Any) -> None:
    if (scope := this_thread.scope) is not None and name in vars(part):
        scope.pop(_Maps, None)
    object.__setattr__(part, name, value)


def install(host: ModuleType, patch: Patch) -> None:
    def remembering(name: str, source: str, stock: Callable[[Any], Any]) -> property:
        def get(signature: Any) -> Any:
            if (scope := this_thread.scope) is None:
                return stock(signature)
            maps, specs = scope.table(_Maps), getattr(signature, source)
            key = name, id(signature)
            # Comparing lists of the same objects takes about a nanosecond for each.
            if key in maps and maps[key][0] == specs:
                patch.count_step()
            else:
                maps[key] = list(specs), stock(signature)
            return maps[key][1]

        return property(get)

    for name, source in _MAPS.items():
        stock = getattr(host.ExportGraphSignature, name).fget
        require_mentions(stock, [source])
        patch.put(attribute(host.ExportGraphSignature, name), remembering(name, source, stock))
    for part in _PARTS:
        patch.put(attribute(getattr(host, part), "__setattr__"), _set_attribute)
