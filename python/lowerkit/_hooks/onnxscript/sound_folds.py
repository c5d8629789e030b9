"""Stops the optimizer from folding a node to something that it is not, such as one random draw."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_mentions
from lowerkit._hooks.onnx_ir import count_fix_at


def install(host: ModuleType, patch: Patch) -> None:
    require_mentions(
        host.FoldConstantsPass.process_node, ["_is_non_deterministic_op", "lookup_evaluators"]
    )
    from lowerkit.onnx._fixes import folds

    def must_stay(stock: Stock, node: Any) -> bool:
        if (fix := folds.fix_against_computing(node)) is None:
            return bool(stock(node))
        count_fix_at(patch, node, fix)
        return True

    def evaluate(stock: Stock, node: Any, builder: Any, state: Any) -> Any:
        fix, is_unsound = folds.GUARDS[node.op_type]
        if not is_unsound(node, state):
            return stock(node, builder, state)
        count_fix_at(patch, node, fix)
        return None

    patch.wrap(host, "_is_non_deterministic_op", must_stay)
    for operator in folds.GUARDS:
        for evaluator in host.registry.op_evaluators.get(("", operator), ()):
            patch.wrap(evaluator, "function", evaluate)
