"""Shares sympy's answers between sizes that differ only in the names of their symbols.

Each tensor of a KV cache has symbols of its own, so every layer asks the same questions about new
ones. Symbols are numbered in the order of their names, and so sympy sorts both cases alike.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import sympy

_UNKNOWN = object()


class Outline(NamedTuple):
    form: int  # the same for expressions that differ only in their symbols' names
    symbols: tuple[sympy.Symbol, ...]


def _by_name(symbols: Any) -> tuple[sympy.Symbol, ...]:
    return tuple(sorted(symbols, key=lambda symbol: symbol.name))


def _form(part: Any, numbers: dict[sympy.Symbol, int]) -> tuple[Any, ...]:
    if not isinstance(part, sympy.Basic):
        return type(part), part
    content = part._hashable_content()
    if type(part) is sympy.Symbol:
        return numbers[part], content[1:]  # after its name come its assumptions
    return type(part), *(_form(item, numbers) for item in content)


class Answers:
    """One export's table."""

    def __init__(self) -> None:
        self._outlines: dict[sympy.Basic, Outline] = {}
        self._forms: dict[Hashable, int] = {}
        self._answers: dict[Hashable, Any] = {}

    def outline(self, expression: sympy.Basic) -> Outline:
        outline = self._outlines.get(expression)
        if outline is None:
            symbols = _by_name(expression.atoms(sympy.Symbol))
            form = _form(expression, {symbol: at for at, symbol in enumerate(symbols)})
            number = self._forms.setdefault(form, len(self._forms))
            outline = self._outlines[expression] = Outline(number, symbols)
        return outline

    def pair_key(self, left: sympy.Basic, right: sympy.Basic) -> Hashable:
        first, second = self.outline(left), self.outline(right)
        symbols = _by_name({*first.symbols, *second.symbols})
        sides = tuple((symbol in first.symbols, symbol in second.symbols) for symbol in symbols)
        return first.form, second.form, sides

    def look_up(self, key: Hashable, ask: Callable[[], Any], count: Callable[[], None]) -> Any:
        answer = self._answers.get(key, _UNKNOWN)
        if answer is not _UNKNOWN:
            count()
            return answer
        answer = ask()
        if not getattr(answer, "free_symbols", None):
            self._answers[key] = answer
        return answer
