"""Looks up arithmetic and questions on symbolic sizes, so that sympy sees each case once."""

import functools
from types import MethodType, ModuleType
from typing import Any

import sympy
from torch.fx.experimental import proxy_tensor, sym_node, symbolic_shapes

from lowerkit import _C
from lowerkit._hooks.contract import Patch, Stock, attribute, require_fingerprint, this_thread
from lowerkit._hooks.tally import Tally
from lowerkit._tracing.sizes import Kind, SizeTable, proxy_mode

# SymNode's methods, each with the name of the operation that the tracer records for it.
_ARITHMETIC = {
    **{name: name for name in ("add", "sub", "mul", "mod", "int_floordiv", "sym_min", "sym_max")},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge", "sym_not")},
    "and_": "and",
    "or_": "or",
    "sym_and": "and",
    "sym_or": "or",
}
_YES_OR_NO = (
    "guard_bool",
    "guard_or_false",
    "guard_or_true",
    "expect_true",
    "statically_known_true",
)
_OTHERS = {
    "wrap_int": Kind.WRAPS,
    "wrap_bool": Kind.WRAPS,
    "maybe_as_int": Kind.READS,
    "guard_int": Kind.ASKS,
}


def install(_: ModuleType, patch: Patch) -> None:
    node = sym_node.SymNode
    methods = ["__init__", "expr", *_ARITHMETIC, *_YES_OR_NO, *_OTHERS]
    require_fingerprint(
        sym_node,
        ["_make_node_magic", "wrap_node", "to_node", *(f"SymNode.{name}" for name in methods)],
        {
            "ccd22c52d9": "torch 2.13",
            "c49afd7821": "torch 2.14",
            "3f2b62a6e3": "torch 2.15",
            "983372e91e": "torch 2.16",
        },
    )
    require_fingerprint(
        proxy_tensor,
        ["handle_sym_dispatch", "ProxyTorchDispatchMode.__sym_dispatch__"],
        {"e7c1559e34": "torch 2.13 to 2.16"},
    )
    host = _C.size_host(
        {
            "sym_node": node,
            "method_type": MethodType,
            "this_thread": this_thread,
            "table_class": _counted_table(patch.tally),
            "proxy_mode": proxy_mode,
            "true_": sympy.true,
            "false_": sympy.false,
        }
    )

    def method(stock: Stock, kind: Kind, operation: Any = None) -> Stock:
        return _C.SizeMethod(host, stock, kind, operation)

    for name, traced_as in _ARITHMETIC.items():
        kind = Kind.COMPUTES_FROM_RANGES if name == "mod" else Kind.COMPUTES
        operation = sym_node.method_to_operator(traced_as)
        patch.layer(node, name, functools.partial(method, kind=kind, operation=operation))
    for name in _YES_OR_NO:
        patch.layer(node, name, functools.partial(method, kind=Kind.ASKS, operation=bool))
    for name, kind in _OTHERS.items():
        patch.layer(node, name, functools.partial(method, kind=kind))
    patch.put(attribute(node, "expr"), property(method(node.expr.fget, Kind.READS)))

    def update_range(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        finally:
            if (scope := this_thread.scope) is not None:
                scope.table(SizeTable).range_changes += 1

    patch.wrap(symbolic_shapes.ShapeEnv, "_update_var_to_range", update_range)


def _counted_table(tally: Tally) -> Any:
    """Finds this export's table. The scope remembers what it gives, so it counts each export.

    C keeps the function where the collector cannot see it, so it must not refer to the patch.
    """

    def table() -> SizeTable:
        tally.calls += 1
        assert this_thread.scope is not None
        return this_thread.scope.table(SizeTable)

    return table
