"""Checks the links of each graph once, not after almost every pass.

That leaves the model's graph, what the symbolic functions make of it, and the final copy. Between
those, only torch's own passes run.
"""

import contextvars
import inspect
from types import ModuleType
from typing import Any

import torch

from lowerkit._hooks.contract import Patch, Stock, is_called_from, require_mentions, setting
from lowerkit._hooks.torchscript import exporter_module

_LINT = "_jit_pass_lint"

# The graphs that this thread's export has checked, while it optimizes.
_linted: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("linted", default=None)


def _optimize(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    with setting(_linted, []):
        return stock(*args, **kwargs)


def install(_: ModuleType, patch: Patch) -> None:
    utils = exporter_module("utils")
    require_mentions(utils._optimize_graph, [_LINT, "_jit_pass_onnx", "_jit_pass_canonicalize"])
    optimize_code = inspect.unwrap(utils._optimize_graph).__code__

    def lint(stock: Stock, graph: Any) -> None:
        linted = _linted.get()
        # A custom symbolic may ask for a check of its own.
        if linted is None or not is_called_from(optimize_code):
            stock(graph)
        elif any(graph is other for other in linted):
            patch.count_step()
        else:
            linted.append(graph)
            stock(graph)

    patch.wrap(torch._C, _LINT, lint)
    patch.wrap(utils, "_optimize_graph", _optimize)
