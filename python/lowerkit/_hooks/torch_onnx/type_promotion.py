"""Promotes types from the values that tracing has recorded, without running the graph again."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread

_REPLACED = """
    InsertTypePromotion._run _TypePromotionInterpreter.run_node
    _TypePromotionInterpreter._maybe_promote_node _TypePromotionInterpreter._run_node_and_set_meta
"""


def install(host: ModuleType, patch: Patch) -> None:
    require_fingerprint(host, _REPLACED.split(), {"80435893bf": "torch 2.13 to 2.16"})

    def run(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
        from lowerkit.onnx._dynamo import promotion

        interpreter = self.interpreter
        if this_thread.scope is None:
            return stock(self, *args, **kwargs)
        if reason := promotion.why_stock_must_run(interpreter):
            patch.count_fallback(reason)
            return stock(self, *args, **kwargs)
        ours = promotion.Promotion(interpreter, patch.count_step, patch.count_skipped_step)
        interpreter.run_node = ours.run_node
        try:
            return stock(self, *args, **kwargs)
        finally:
            del interpreter.run_node

    patch.wrap(host.InsertTypePromotion, "_run", run)
