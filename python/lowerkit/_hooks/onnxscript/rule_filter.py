"""Tries each rewrite rule of the optimizer only on the nodes that it could match."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread

_REPLACED = """
    RewriteRuleSet._apply_to_graph_or_function _matcher.SimplePatternMatcher.match
    _matcher.SimplePatternMatcher._match_node _matcher.SimplePatternMatcher._match_value
    _matcher.SimplePatternMatcher._match_constant
"""


def install(host: ModuleType, patch: Patch) -> None:
    require_fingerprint(host, _REPLACED.split(), {"4fe541cf73": "onnxscript 0.5.7 to 0.7.2"})
    from lowerkit.onnx._dynamo import rewrite_rules

    def apply(stock: Stock, rules: Any, *args: Any, **options: Any) -> Any:
        # A tracer or a log must see every attempt.
        if this_thread.scope is None or any(options.values()):
            return stock(rules, *args, **options)
        if type(rules) is not host.RewriteRuleSet:
            patch.count_fallback("the rule set is of a custom class")
            return stock(rules, *args, **options)
        patch.count_step()
        return stock(rewrite_rules.IndexedRules(rules, stock), *args, **options)

    patch.wrap(host.RewriteRuleSet, "_apply_to_graph_or_function", apply)
