"""Computes the weights that a batch norm is folded into as they are written."""

import inspect
from types import ModuleType
from typing import Any

import torch

from lowerkit._frames import as_if_direct
from lowerkit._hooks.contract import Patch, Stock, is_called_from, require_mentions
from lowerkit.onnx._torchscript import weight_steps

_FOLD_NORMS = "_jit_pass_onnx_eval_peephole"
_FOLD_CONSTANTS = "_jit_pass_onnx_constant_fold"


def install(host: ModuleType, patch: Patch) -> None:
    require_mentions(host._model_to_graph, [_FOLD_NORMS, _FOLD_CONSTANTS])
    require_mentions(host._export, ["_model_to_graph"])
    callers = [inspect.unwrap(step).__code__ for step in (host._model_to_graph, host._export)]

    def fold_norms(stock: Stock, graph: Any, params: Any) -> Any:
        stock, export = as_if_direct(stock), weight_steps.this_export.get()
        # Any other caller may read the weights.
        if export is None or not is_called_from(*callers):
            return stock(graph, params)
        params = export.folds.fold(stock, graph, params)
        if export.folds:
            patch.count_step()
        return params

    def fold_constants(stock: Stock, *args: Any) -> Any:
        params, export = as_if_direct(stock)(*args), weight_steps.this_export.get()
        return export.folds.with_twins_computed(params) if export and export.folds else params

    patch.wrap(torch._C, _FOLD_NORMS, fold_norms)
    patch.wrap(torch._C, _FOLD_CONSTANTS, fold_constants)
