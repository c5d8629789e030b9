"""Writes no Python code for the graph modules that an export makes on its way."""

import sys
import traceback
from types import FrameType, ModuleType
from typing import Any

from torch.fx import graph_module

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing import lazy_code

# Functions that only pass a request for code on.
_GO_BETWEENS = {
    "torch.fx.graph_module": {"__init__", "graph", "_recompile_submodules"},
    "torch.nn.modules.module": {"__setattr__"},
    "torch.fx._lazy_graph_module": {"_make_graph_module"},
    lazy_code.__name__: {"put_off"},
    __name__: {"recompile"},
}
# These ask for code after each change to a graph, so it is the same when it is written later.
_PASSES = (
    "torch.export.",
    "torch._export.utils",
    "torch._export.passes.",
    "torch._functorch._aot_autograd.graph_c",
    "torch.fx.experimental.proxy_tensor",
)
_ONNX_EXPORTER = "torch.onnx._internal.exporter._core"


def _is_inside_onnx_exporter(frame: FrameType) -> bool:
    """It keeps only its last program, whose code it writes again."""
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    return any(caller.f_globals.get("__name__") == _ONNX_EXPORTER for caller in callers)


def _is_for_a_pass(frame: FrameType | None) -> bool:
    while frame is not None:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if function not in _GO_BETWEENS.get(module, ()):
            # A program's own module has its code, as any other module that a user gets.
            if function == "_create_graph_module_for_export":
                return _is_inside_onnx_exporter(frame)
            return bool(module.startswith(_PASSES))
        frame = frame.f_back
    return False


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        graph_module,
        ["GraphModule.recompile", "_EvalCacheLoader.cache"],
        {"7cd03ae77d": "torch 2.13", "c8e4bbe85b": "torch 2.14 to 2.16"},
    )

    def build(stock: Stock) -> Stock:
        def recompile(module: Any) -> Any:
            lazy_code.forget(module)
            if (
                this_thread.scope is None
                or not _is_for_a_pass(sys._getframe(1))
                or not lazy_code.can_wait(module)
            ):
                return stock(module)
            patch.count_step()
            return lazy_code.put_off(module, stock)

        return recompile

    patch.layer(graph_module.GraphModule, "recompile", build)
