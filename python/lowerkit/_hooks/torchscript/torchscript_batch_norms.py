"""Computes the weights that a batch norm is folded into as they are written."""

import inspect
from types import ModuleType
from typing import Any

import torch

from lowerkit._frames import PACKAGE, as_if_direct
from lowerkit._hooks.contract import Patch, Stock, is_called_from, require_mentions
from lowerkit.onnx._torchscript import weight_steps

_FOLD_NORMS = "_jit_pass_onnx_eval_peephole"
_FOLD_CONSTANTS = "_jit_pass_onnx_constant_fold"
# The other steps that get the weights after the fold.
_LATER_PASSES = """
    _jit_pass_onnx_graph_shape_type_inference _jit_pass_onnx_eliminate_unused_items
    _jit_pass_filter_non_tensor_arguments _jit_pass_onnx_deduplicate_initializers
"""


def _is_another_librarys(step: Any) -> bool:
    while inspect.isfunction(step) and step.__code__.co_filename.startswith(PACKAGE):
        step = getattr(step, "__wrapped__", None)
    return not inspect.isbuiltin(getattr(step, "__func__", step))


def install(host: ModuleType, patch: Patch) -> None:
    require_mentions(host._model_to_graph, [_FOLD_NORMS, _FOLD_CONSTANTS])
    require_mentions(host._export, ["_model_to_graph"])
    callers = [inspect.unwrap(step).__code__ for step in (host._model_to_graph, host._export)]

    def fold_norms(stock: Stock, graph: Any, params: Any) -> Any:
        stock, export = as_if_direct(stock), weight_steps.this_export.get()
        if export is None:
            return stock(graph, params)
        passes = [getattr(torch._C, name) for name in (_FOLD_CONSTANTS, *_LATER_PASSES.split())]
        is_watched = any(map(_is_another_librarys, [*passes, torch._C.Graph._export_onnx]))
        if is_watched or not is_called_from(*callers):
            patch.count_skipped_step("another library may read the weights")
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
