"""Writes no Python code for the graph modules that an export makes on its way."""

import sys
import traceback
from types import FrameType, ModuleType
from typing import Any

from torch.fx import graph_module

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._hooks.lowering_steps import is_lowering
from lowerkit._tracing import lazy_code

# Functions that only pass a request for code on.
_GO_BETWEENS = {
    "torch.fx.graph_module": {"__init__", "graph", "_recompile_submodules"},
    "torch.nn.modules.module": {"__setattr__"},
    "torch.fx._lazy_graph_module": {"_make_graph_module"},
    lazy_code.__name__: {"put_off", "keep_waiting"},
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
_LOWERING_PASSES = (
    *_PASSES,
    *("executorch.", "torchao.quantization.pt2e.", "torch._export.pass_base", "torch.fx.passes."),
    *("torch.fx.subgraph_rewriter", "lowerkit._hooks.executorch."),
)
_EDITS = "__deepcopy__", "eliminate_dead_code"
_ONNX_EXPORTER = "torch.onnx._internal.exporter._core"


def _home(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_inside_onnx_exporter(frame: FrameType) -> bool:
    """It keeps only its last program, whose code it writes again."""
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    return _ONNX_EXPORTER in map(_home, callers)


def _is_for_a_pass(frame: FrameType | None) -> bool:
    while frame is not None:
        module, function = _home(frame), frame.f_code.co_name
        if function not in _GO_BETWEENS.get(module, ()):
            # A program's own module has its code, as any other module that a user gets.
            if function == "_create_graph_module_for_export":
                return _is_inside_onnx_exporter(frame)
            return bool(module.startswith(_PASSES))
        frame = frame.f_back
    return False


def _is_for_lowering(frame: FrameType | None) -> bool:
    """A lowering step writes the code of what it returns. A user's own pass gets its code."""
    while frame is not None and frame.f_code.co_name in _GO_BETWEENS.get(_home(frame), ()):
        frame = frame.f_back
    if frame is None:
        return False
    return _home(frame).startswith(_LOWERING_PASSES) or frame.f_code.co_name in _EDITS


def install(_: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        graph_module,
        ["GraphModule.recompile", "_EvalCacheLoader.cache"],
        {"7cd03ae77d": "torch 2.13", "c8e4bbe85b": "torch 2.14 to 2.16"},
    )

    def build(stock: Stock) -> Stock:
        def recompile(module: Any) -> Any:
            is_wanted = _is_for_lowering if is_lowering() else _is_for_a_pass
            can_wait = this_thread.scope is not None and is_wanted(sys._getframe(1))
            if can_wait and is_lowering() and lazy_code.is_put_off(module):
                return lazy_code.keep_waiting(module)
            lazy_code.forget(module)
            if not (can_wait and lazy_code.can_wait(module)):
                return stock(module)
            patch.count_step()
            return lazy_code.put_off(module, stock)

        return recompile

    patch.layer(graph_module.GraphModule, "recompile", build)
