"""Chooses other sizes for an export's dynamic axes, and makes inputs of those sizes."""

import ast
import itertools
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# The name of an axis, and its size in the example.
Symbol = tuple[str, int]
Sizes = dict[Symbol, int]
Ranges = Mapping[str, tuple[int, int]]

UNBOUNDED = 1, sys.maxsize
# Many networks take only multiples of this. It also keeps a larger trial affordable.
_STEP = 32
_LONGEST_FORMULA = 200
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
# For each kind of trial, the sizes to try in turn, from a size and a step.
DIRECTIONS: dict[str, Callable[[int, int], tuple[int, ...]]] = {
    "smaller": lambda size, step: (size - step // 2 - 1, size - step, size // 2),
    "smallest": lambda size, step: (1, 1, 1),
    "larger": lambda size, step: (size + step + (step > 1), size + step, 2 * size),
}


def evaluate(formula: str, known: Mapping[str, int]) -> int | None:
    """The value of a size such as "past + 1". None if it is no such formula."""

    def value(node: ast.AST) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return known[name]
            case ast.BinOp(left=left, op=op, right=right):
                return _OPERATORS[type(op)](value(left), value(right))
        raise KeyError(node)

    try:
        return value(ast.parse(formula[:_LONGEST_FORMULA], mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


class Axis(NamedTuple):
    input: int
    axis: int


class DynamicAxes:
    """The symbols of the example's axes, split into those that are free and those that follow.

    Exporters often give two names to axes that the model needs equal, or name a sum, such as a
    mask's length, with no formula. So each such relation that holds in the example is kept.
    """

    def __init__(
        self, dims: Sequence[Sequence[int | str]], shapes: Sequence[Sequence[int]], ranges: Ranges
    ) -> None:
        self.places: dict[Symbol, list[Axis]] = {}
        self._ranges = ranges
        self._fixed: set[int] = set()
        for at, (names, shape) in enumerate(zip(dims, shapes, strict=True)):
            for axis, (name, size) in enumerate(zip(names, shape, strict=False)):
                if isinstance(name, str):
                    self.places.setdefault((name, size), []).append(Axis(at, axis))
                elif axis == len(shape) - 1:
                    self._fixed.add(size)
        self._rules: dict[Symbol, Callable[[Sizes], int]] = {}
        self.free: list[Symbol] = []
        self._read_formulas()
        plain = [each for each in self.places if each[1] and each not in self._rules]
        inputs_of: dict[Symbol, set[int]] = {}
        for symbol in sorted(plain, key=lambda each: each[1]):
            own = {place.input for place in self.places[symbol]}
            twins = [x for x in inputs_of if x[1] == symbol[1] and not inputs_of[x] & own]
            twins.sort(key=lambda each: self._axis_of(each) != self._axis_of(symbol))
            inputs_of.setdefault(twins[0] if twins else symbol, set()).update(own)
            if rule := operator.itemgetter(twins[0]) if twins else self._as_sum(symbol):
                self._rules[symbol] = rule
            else:
                self.free.append(symbol)

    def _axis_of(self, symbol: Symbol) -> int:
        return self.places[symbol][0].axis if symbol in self.places else 1

    def _read_formulas(self) -> None:
        self._formulas: list[Symbol] = []
        known = dict(self.places.keys())
        for formula, size in self.places:
            names = set(re.findall(r"[A-Za-z_]\w*", formula)) - {formula}
            if len(names) == 1 and names - known.keys():  # as in "2*half", with no axis "half"
                [name] = names
                start, second = (evaluate(formula, known | {name: n}) for n in (0, 1))
                if start is not None and second is not None and second > start:
                    known[name] = (size - start) // (second - start)
                    self.free.append((name, known[name]))
            if names and evaluate(formula, known) == size:
                self._formulas.append((formula, size))
        for symbol in self._formulas:
            self._rules[symbol] = operator.itemgetter(symbol)

    def _as_sum(self, symbol: Symbol) -> Callable[[Sizes], int] | None:
        """The first axis counts rows, and is taken for a part of no sum."""
        parts = [each for each in self.free if self._axis_of(each)] if self._axis_of(symbol) else []
        for first, second in itertools.combinations(parts, 2):
            if first[1] + second[1] == symbol[1]:
                return lambda sizes: sizes[first] + sizes[second]
        for part in parts:
            if (rest := symbol[1] - part[1]) in self._fixed:
                return lambda sizes: sizes[part] + rest
        return None

    def _complete(self, moved: Sizes) -> Sizes | None:
        sizes = {symbol: symbol[1] for symbol in (*self.places, *self.free)} | moved
        for symbol, rule in self._rules.items():
            sizes[symbol] = rule(sizes)
        known = {name: size for (name, _), size in sizes.items()}
        sizes |= {symbol: evaluate(symbol[0], known) or 0 for symbol in self._formulas}
        for (name, old), size in sizes.items():
            low, high = self._ranges.get(name, UNBOUNDED)
            if size != old and not low <= size <= high:
                return None
        return sizes

    def choices(self, direction: str, moving: Sequence[Symbol]) -> Iterator[Sizes]:
        """Sizes within the declared ranges, in which only these free symbols have moved."""
        options = []
        for symbol in moving:
            name, size = symbol
            step = min(size, _STEP) if self._axis_of(symbol) else 1
            low, high = self._ranges.get(name, UNBOUNDED)
            options.append([min(max(n, low), high) for n in DIRECTIONS[direction](size, step)])
        for chosen in dict.fromkeys(zip(*options, strict=True)):
            if sizes := self._complete(dict(zip(moving, chosen, strict=True))):
                yield sizes

    def resized(self, values: Sequence[Any], sizes: Sizes) -> list[Any]:
        """Cuts and repeats the values, which are arrays or tensors."""
        values = list(values)
        for symbol, places in self.places.items():
            old, new = symbol[1], sizes[symbol]
            head, tail = [at % old for at in range(new)], list(range(old - new, old))
            # Cutting a mask that is padded on the left to its head would mask a whole row.
            keeps_tail = new < old and any(_empties(values[x.input], x.axis, head) for x in places)
            for at, axis in places if new != old else ():
                values[at] = _taken(values[at], axis, tail if keeps_tail else head)
        return values


def _taken(value: Any, axis: int, indices: list[int]) -> Any:
    return value[(*[slice(None)] * axis, indices)]


def _empties(value: Any, axis: int, indices: list[int]) -> bool:
    if not axis or not re.search(r"(?<!q)(?<!qu)int|bool", str(value.dtype)):
        return False
    return bool(((value != 0).any(axis) & ~(_taken(value, axis, indices) != 0).any(axis)).any())
