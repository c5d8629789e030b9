"""Prints no graph for a debug message that will not be logged."""

import logging
import sys
from types import ModuleType
from typing import Any

from torch.fx import GraphModule

from lowerkit._hooks.contract import Patch, Stock, attribute, this_thread

# The functions that print a whole module for a debug message and for nothing else, by their logger.
_BACKEND_API = "executorch.exir.backend.backend_api"
_ATTENTION = "executorch.backends.xnnpack._passes.convert_to_sdpa"
_LINEAR = "executorch.backends.xnnpack._passes.convert_to_linear"
_LOGGERS = {
    (_LINEAR, "call"): _LINEAR,
    (_BACKEND_API, "_create_partitions_in_graph_module"): None,
    (_BACKEND_API, "_partition_and_lower_one_graph_module"): None,
    (_ATTENTION, "call"): _ATTENTION,
}


def install(_: ModuleType, patch: Patch) -> None:
    def is_unread() -> bool:
        frame = sys._getframe(2)
        caller = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if this_thread.scope is None or caller not in _LOGGERS:
            return False
        if logging.getLogger(_LOGGERS[caller]).isEnabledFor(logging.DEBUG):
            return False
        patch.count_step()
        return True

    def as_text(module: Any, form: str) -> str:
        return "" if is_unread() else object.__format__(module, form)

    def printing(stock: Stock) -> Stock:
        def print_readable(module: Any, *args: Any, **kwargs: Any) -> Any:
            return "" if is_unread() else stock(module, *args, **kwargs)

        return print_readable

    patch.put(attribute(GraphModule, "__format__"), as_text)
    patch.layer(GraphModule, "print_readable", printing)
