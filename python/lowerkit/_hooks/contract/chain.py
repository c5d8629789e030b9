"""One chain of layers for each patched attribute, so that hooks come and go in any order.

A chain reads stock's value when its first layer comes. After each change it builds the attribute
anew, from that value up through the layers that remain. Callers hold the lock of `switches`.
"""

import enum
import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

ABSENT: Any = object()


class Slot(NamedTuple):
    """A place in a host that holds one value, or `ABSENT`."""

    key: Hashable
    read: Callable[[], Any]
    write: Callable[[Any], object]


def attribute(owner: Any, name: str) -> Slot:
    def read() -> Any:
        # What a class only inherits must not become its own when the patch is undone.
        is_class = isinstance(owner, type)
        return vars(owner).get(name, ABSENT) if is_class else getattr(owner, name, ABSENT)

    def write(value: Any) -> None:
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)

    return Slot((id(owner), name), read, write)


def entry(table: dict[Any, Any], key: Hashable, changed: Callable[[], object] = tuple) -> Slot:
    """An entry of a dict. `changed` runs after each write, to clear a cache, say."""

    def write(value: Any) -> None:
        table.pop(key) if value is ABSENT else table.update({key: value})
        changed()

    return Slot((id(table), key), functools.partial(table.get, key, ABSENT), write)


class Rank(enum.IntEnum):
    """Layers lie in this order from stock outwards, whichever came first."""

    REPLACES = 0
    WRAPS = 1
    MENDS = 2
    TIMES = 3
    WATCHES = 4


class Layer(NamedTuple):
    slot: Slot
    rank: Rank
    build: Callable[[Any], Any]  # makes the attribute's value from the one below
    is_everywhere: bool = False  # modules that have imported the value by name get ours too


class _Chain:
    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.stock = self.top = slot.read()
        self.layers: list[Layer] = []
        self.is_everywhere = False

    def rebuild(self, swaps: list[tuple[Any, Any]]) -> None:
        value = self.stock
        for layer in sorted(self.layers, key=lambda layer: layer.rank):
            value = layer.build(value)
        if value is not self.top:
            self.slot.write(value)
            if self.is_everywhere:
                swaps.append((self.top, value))
            self.top = value


# A slot has several chains if another library has patched over ours: its value is then the stock of
# a newer chain. The older one stays, to be tidied up if that library ever puts our value back.
_chains: dict[Hashable, list[_Chain]] = {}


def _rebuild_top(slot: Slot, swaps: list[tuple[Any, Any]]) -> None:
    chains = _chains[slot.key]
    while chain := next((each for each in chains if each.top is slot.read()), None):
        chain.rebuild(swaps)
        if chain.layers:
            return
        chains.remove(chain)
    if not chains:
        del _chains[slot.key]


def _swap_in_modules(swaps: Iterable[tuple[Any, Any]]) -> None:
    """Every module's global that is the first of a pair becomes the second, pair after pair."""
    successors: dict[int, Any] = {}
    for old, new in swaps:
        successors = {key: new if value is old else value for key, value in successors.items()}
        successors[id(old)] = new
    for module in list(sys.modules.values()) if successors else ():
        if issubclass(type(module), ModuleType):
            # Not vars(), which would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            if not successors.keys().isdisjoint(map(id, list(names.values()))):
                names.update(
                    {n: successors[id(v)] for n, v in names.items() if id(v) in successors}
                )


def remove(layers: list[Layer]) -> None:
    swaps: list[tuple[Any, Any]] = []
    for layer in reversed(layers):
        for chain in _chains.get(layer.slot.key, ()):
            if any(each is layer for each in chain.layers):
                chain.layers = [each for each in chain.layers if each is not layer]
                _rebuild_top(layer.slot, swaps)
                break
    _swap_in_modules(swaps)


def add(layers: list[Layer]) -> None:
    """Adds them all. If one fails, it adds none and raises."""
    swaps: list[tuple[Any, Any]] = []
    try:
        for layer in layers:
            current = layer.slot.read()
            chains = _chains.setdefault(layer.slot.key, [])
            if (chain := next((each for each in chains if each.top is current), None)) is None:
                chains.append(chain := _Chain(layer.slot))
            chain.layers.append(layer)
            chain.is_everywhere |= layer.is_everywhere
            chain.rebuild(swaps)
    except BaseException:
        _swap_in_modules(swaps)
        remove(layers)
        raise
    _swap_in_modules(swaps)
