"""Stops each rewrite of the optimizer that would change a result."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_mentions, require_parameters
from lowerkit._hooks.onnx_ir import count_fix_at


def install(host: ModuleType, patch: Patch) -> None:
    rule_class = host.RewriteRule
    require_parameters(rule_class.try_rewrite, "self", "model", "graph_or_function", "node")
    require_mentions(rule_class.try_rewrite, ["match", "_replacement_pattern"])
    from lowerkit.onnx._fixes import rewrites

    def match(stock: Stock, rule: Any, *args: Any, **kwargs: Any) -> Any:
        found = stock(rule, *args, **kwargs)
        if not found or (fix := rewrites.fix_against(rule, found)) is None:
            return found
        count_fix_at(patch, found.nodes[0], fix)
        return None

    def rewrite(
        stock: Stock, rule: Any, model: Any, graph_or_function: Any, *args: Any, **kwargs: Any
    ) -> Any:
        made = stock(rule, model, graph_or_function, *args, **kwargs)
        if (
            made
            and rewrites.name_of(rule)
            and rewrites.rename_clashes(rule, graph_or_function, made)
        ):
            patch.count_fix("name_clash")
        return made

    patch.wrap(rule_class, "match", match)
    patch.wrap(rule_class, "try_rewrite", rewrite)
