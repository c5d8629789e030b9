"""Keeps the optimizer from merging two random nodes that have the same input."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock
from lowerkit._hooks.onnx_ir import count_fix_at


def install(host: ModuleType, patch: Patch) -> None:
    from lowerkit.onnx._fixes import folds

    def is_random(stock: Stock, node: Any) -> bool:
        if stock(node):
            return True
        if not folds.is_random(node):
            return False
        if any(
            other is not node and other.op_type == node.op_type
            for other in node.inputs[0].consumers()
        ):
            count_fix_at(patch, node, "random_draws")
        return True

    patch.wrap(host, "_is_non_deterministic_op", is_random)
