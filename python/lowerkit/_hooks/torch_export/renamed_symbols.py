"""Compares sizes once for all that differ only in their symbols, as those of a KV cache do."""

from types import ModuleType
from typing import Any

import sympy
from sympy.core import relational
from torch.fx.experimental import symbolic_shapes

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing.symbols import Answers

_FROM_RANGES = "_maybe_evaluate_static_worker"


def install(_: ModuleType, patch: Patch) -> None:
    # It must depend on its arguments alone.
    require_fingerprint(
        symbolic_shapes,
        [_FROM_RANGES],
        {"f973aa1822": "torch 2.13 to 2.15", "d55ec3a03d": "torch 2.16"},
    )

    def comparing(stock: Stock) -> Stock:
        def compare(left: Any, right: Any, assumptions: Any = None) -> Any:
            scope = this_thread.scope
            are_sizes = isinstance(left, sympy.Expr) and isinstance(right, sympy.Expr)
            if scope is None or assumptions is not None or not are_sizes:
                return stock(left, right, assumptions)
            answers = scope.table(Answers)
            key = stock, answers.pair_key(left, right)
            return answers.look_up(key, lambda: stock(left, right), patch.count_step)

        return compare

    def bounding(stock: Stock) -> Stock:
        def evaluate(expression: Any, symbols: Any, *options: Any) -> Any:
            if (scope := this_thread.scope) is None:
                return stock(expression, symbols, *options)
            answers = scope.table(Answers)
            outline = answers.outline(expression)
            if outline.symbols != tuple(facts[0] for facts in symbols):
                return stock(expression, symbols, *options)
            key = outline.form, tuple(facts[1:] for facts in symbols), options
            return answers.look_up(
                key, lambda: stock(expression, symbols, *options), patch.count_step
            )

        return evaluate

    for name in ("is_ge", "is_eq"):  # sympy's other comparisons call these
        patch.layer(relational, name, comparing)
    patch.layer(symbolic_shapes, _FROM_RANGES, bounding)
