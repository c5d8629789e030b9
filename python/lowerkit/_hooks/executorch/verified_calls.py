"""Has the Edge verifier check each distinct call once."""

from types import ModuleType
from typing import Any

import torch
from torch._export import verifier
from torch._subclasses.fake_tensor import FakeTensor

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing.call_results import CallResults, changed_results
from lowerkit._tracing.sizes import SizeTable, is_served


class _Accepted(set[tuple[Any, ...]]):
    """Operators with the element types that the verifier has found nothing wrong with."""


class _Latest:
    """The validator that ran last, and the nodes of its graph that need results of their own."""

    validator: Any = None
    changed: set[Any]


def _types_in(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return item.dtype
    if isinstance(item, tuple | list):
        return type(item), *map(_types_in, item)
    return type(item)


def install(host: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        host,
        ["EdgeOpArgValidator"],
        {"23087dc166": "executorch 1.4 and 1.5", "d2e1771ce0": "executorch 1.6"},
    )
    require_fingerprint(
        verifier, ["_check_val"], {"d4e798ac86": "torch 2.13", "e52f306532": "torch 2.14 and 2.15"}
    )
    edge_type = host.EdgeOpOverload

    def build(stock: Stock) -> Stock:
        def call_function(validator: Any, target: Any, args: Any, kwargs: Any) -> Any:
            scope = this_thread.scope
            if scope is None or type(target) is not edge_type or not is_served():
                return stock(validator, target, args, kwargs)
            if (latest := scope[_Latest]).validator is not validator:
                latest.validator, latest.changed = validator, changed_results(validator.graph)
            if validator.node in latest.changed:
                patch.count_skipped_step("a result that is written to, or whose data is read")
                return stock(validator, target, args, kwargs)
            result = validator.node.meta.get("val", ...)
            key = target, *kwargs, _types_in((args, *kwargs.values(), result))
            if key in scope[_Accepted]:
                patch.count_step()
                return scope[CallResults].borrow(target._op, args, kwargs, scope[SizeTable])
            patch.count_skipped_step("the first of its kind")
            result = stock(validator, target, args, kwargs)
            if target not in validator.violating_ops:
                scope[_Accepted].add(key)
            return result

        return call_function

    def checking_value(stock: Stock) -> Stock:
        def check(node: Any) -> Any:
            is_right = this_thread.scope is not None and type(node.meta.get("val")) is FakeTensor
            return None if is_right else stock(node)

        return check

    patch.layer(verifier, "_check_val", checking_value)
    patch.layer(host.EdgeOpArgValidator, "call_function", build)
