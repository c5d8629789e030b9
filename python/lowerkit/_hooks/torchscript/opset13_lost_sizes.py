"""Lets an operator that refuses an unknown size try again, with the traced sizes that are fixed."""

import functools
import itertools
import warnings
from types import ModuleType
from typing import Any

import torch

from lowerkit._hooks.contract import Patch, Stock, require_parameters, setting
from lowerkit._hooks.torchscript import exporter_module
from lowerkit.onnx._opset13 import lost_sizes

_OPSET = 13


def _optimize(stock: Stock, graph: Any, *args: Any, **kwargs: Any) -> Any:
    if exporter_module("utils").GLOBALS.export_onnx_opset_version < _OPSET:
        return stock(graph, *args, **kwargs)
    sizes = lost_sizes.LostSizes(graph, kwargs.get("params_dict") or {})
    # Only an input that has a name can have a dynamic axis.
    for value in itertools.islice(graph.inputs(), len(kwargs.get("input_names") or ())):
        sizes.remember(value)
    with setting(lost_sizes.current, sizes):
        return stock(graph, *args, **kwargs)


def _is_left_to_aten(node: Any, result: Any) -> bool:
    """How an operator refuses if `operator_export_type` allows nodes that are not ONNX's."""
    if result is None:
        return bool(node.kind().startswith("aten::"))
    first = result[0] if isinstance(result, list | tuple) and result else result
    return isinstance(first, torch.Value) and first.node().kind() == "aten::ATen"


def install(host: ModuleType, patch: Patch) -> None:
    utils = exporter_module("utils")
    require_parameters(utils._optimize_graph, "graph")
    require_parameters(utils._run_symbolic_function, "graph", "block", "node", "inputs")
    only_onnx = host.OperatorExportTypes.ONNX

    def lower(
        stock: Stock, graph: Any, block: Any, node: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        lower_once = functools.partial(stock, graph, block, node, inputs, *args, **kwargs)
        if (sizes := lost_sizes.current.get()) is None:
            return lower_once()
        refusal = result = None
        try:
            result = lower_once()
            is_strict = utils.GLOBALS.operator_export_type == only_onnx
            if is_strict or not _is_left_to_aten(node, result):
                return result
        except Warning:
            raise
        except Exception as error:
            refusal = error
        with warnings.catch_warnings(action="ignore"):  # the first try has given them
            if sizes.restore(node, inputs, is_needed=True):
                patch.count_step()
                return lower_once()
        if refusal is not None:
            raise refusal
        return result

    patch.wrap(utils, "_run_symbolic_function", lower)
    patch.wrap(utils, "_optimize_graph", _optimize)
