"""Tells at a glance that a rule of onnxscript's optimizer cannot match a node.

The optimizer tries every rule on every node. It sets up a match before it looks at the operator,
and for a pattern with several outputs it first indexes the whole graph.
"""

from typing import Any

from onnxscript.rewriter import _matcher, _pattern_ir, _rewrite_rule


def first_operator(rule: Any) -> str | None:
    """The operator that a match must begin with, if the rule matches in the standard way."""
    matcher: Any = getattr(rule, "_matcher", None)
    if type(rule) is not _rewrite_rule.RewriteRule or getattr(rule, "_verbose", True):
        return None
    if type(matcher) is not _matcher.SimplePatternMatcher:
        return None
    operator = matcher.pattern.output_nodes[0].op
    return str(operator) if type(operator) is _pattern_ir.StringConstantPattern else None
