"""Lowers a call by a fix where stock's lowering is wrong, invalid or refused."""

import math
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_mentions, require_parameters
from lowerkit._hooks.contract.chain import Rank
from lowerkit._hooks.contract.scope import export_scope, this_thread


def _has_negative_zero(constant: Any) -> bool:
    numbers = constant if isinstance(constant, list | tuple) else [constant]
    return any(type(x) is float and not x and math.copysign(1, x) < 0 for x in numbers)


def install(host: ModuleType, patch: Patch) -> None:
    require_parameters(host._dispatching.dispatch, "node", "registry", exactly=True)
    require_parameters(host._building._get_or_create_constant, "constant_farm", "arg", "dtype")
    require_mentions(
        host._handle_call_function_node_with_lowering, ["dispatch", "OpRecorder", "current_tracer"]
    )

    def make_table() -> Any:
        from lowerkit.onnx._fixes import calls

        return calls.Calls(patch.count_fix)

    def translate(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        with export_scope():
            return stock(*args, **kwargs)

    def dispatch(stock: Stock, node: Any, registry: Any) -> Any:
        lowering, message = stock(node, registry)
        if this_thread.scope is not None:
            lowering = this_thread.scope[make_table].lowering(node, lowering, registry)
        return lowering, message

    def constant(stock: Stock, pool: dict[Any, Any], number: Any, dtype: Any, *rest: Any) -> Any:
        """The pool takes -0.0 for 0.0, so that gets a key of its own."""
        if not _has_negative_zero(number):
            return stock(pool, number, dtype, *rest)
        key = tuple(number) if isinstance(number, list) else number, (dtype, repr(number))
        if (key[0], dtype) in pool:
            patch.count_fix("negative_zero")
        if key not in pool:
            pool[key] = stock({}, number, dtype, *rest)
        return pool[key]

    patch.wrap(host, "_translate_fx_graph", translate)
    patch.wrap(host._dispatching, "dispatch", dispatch, rank=Rank.MENDS)
    patch.wrap(host._building, "_get_or_create_constant", constant)
