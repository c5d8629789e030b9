"""Skips each rewrite rule of the optimizer whose first operator is not the node's."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_parameters, this_thread


class _FirstOperators(dict[Any, str | None]):
    """By rule, for the rules that an export has met."""


def install(host: ModuleType, patch: Patch) -> None:
    from lowerkit.onnx._dynamo import rewrite_rules

    require_parameters(host.RewriteRule.try_rewrite, "self", "model", "graph_or_function", "node")

    def try_rewrite(stock: Stock, rule: Any, *args: Any, **options: Any) -> Any:
        scope = this_thread.scope
        # A tracer or a log must see every attempt.
        if scope is not None and len(args) == 3 and not any(options.values()):
            known = scope.table(_FirstOperators)
            if rule not in known:
                known[rule] = rewrite_rules.first_operator(rule)
            if known[rule] not in (None, args[2].op_type):
                patch.count_step()
                return None
        return stock(rule, *args, **options)

    patch.wrap(host.RewriteRule, "try_rewrite", try_rewrite)
