"""What a ShapeEnv knows about the sizes in one call.

A result rests on those facts alone. So it outlasts a guard on other symbols, such as each layer
adds for its part of a KV cache.
"""

import itertools
from collections.abc import Hashable
from typing import Any

from torch.fx.experimental.sym_node import SymNode

from lowerkit._tracing.sizes import SizeTable


class Premises:
    """For the calls of one key writer, on one ShapeEnv."""

    def __init__(self, shape_env: Any, table: SizeTable) -> None:
        self._env, self._table = shape_env, table
        self._state: Any = None
        self._by_call: dict[bytes, int] = {}  # in that state
        self._by_symbols: dict[frozenset[Any], int] = {}  # the same
        self._numbers: dict[Hashable, int] = {}
        self._symbols: dict[Any, frozenset[Any]] = {}
        # For some symbols, how many axioms have been looked at, and those that are about them.
        self._axioms: dict[frozenset[Any], tuple[int, int]] = {}

    def of(self, arguments: bytes, operands: list[Any]) -> int:
        """A number that is the same whenever the facts about this call's sizes are."""
        if self._env is None:
            return 0
        if (state := self._table.state(self._env)) != self._state:
            self._state, self._by_call, self._by_symbols = state, {}, {}
        number = self._by_call.get(arguments)
        if number is None:
            sizes = (self._symbols_in(size._expr) for size in operands if type(size) is SymNode)
            symbols = frozenset().union(*sizes)
            if symbols not in self._by_symbols:
                facts = self._facts(symbols)
                self._by_symbols[symbols] = self._numbers.setdefault(facts, len(self._numbers))
            number = self._by_call[arguments] = self._by_symbols[symbols]
        return number

    def _symbols_in(self, expression: Any) -> frozenset[Any]:
        symbols = self._symbols.get(expression)
        if symbols is None:
            symbols = self._symbols[expression] = frozenset(expression.free_symbols)
        return symbols

    def _facts(self, symbols: frozenset[Any]) -> Hashable:
        env, pending = self._env, list(symbols)
        known: dict[Any, Any] = {}
        while pending:
            symbol = pending.pop()
            replacement = env.replacements.get(symbol)
            if symbol not in known and replacement is not None:
                pending += self._symbols_in(replacement)
            known[symbol] = replacement, env.var_to_range.get(symbol)
        axioms = self._count_axioms(frozenset(known))
        return frozenset(known.items()), axioms, frozenset(env.divisible), self._table.mood(env)

    def _count_axioms(self, symbols: frozenset[Any]) -> int:
        """Guards become axioms, and one applies only to a question that has all of its symbols."""
        seen, count = self._axioms.get(symbols, (0, 0))
        for axiom in itertools.islice(self._env.axioms, seen, None):
            count += self._symbols_in(axiom) <= symbols
        self._axioms[symbols] = len(self._env.axioms), count
        return count
