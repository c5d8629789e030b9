"""Skips the walk that splits constant lists of tensors, if the graph has none."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_mentions, require_parameters
from lowerkit._hooks.torchscript import exporter_module
from lowerkit.onnx._torchscript import graph_walks


def install(_: ModuleType, patch: Patch) -> None:
    utils = exporter_module("utils")
    require_parameters(utils._split_tensor_list_constants, "g", "block")
    require_mentions(utils._split_tensor_list_constants, ["_is_constant_tensor_list"])

    def split_constants(stock: Stock, g: Any, block: Any) -> None:
        patch.count_step()
        # Stock calls itself for each inner block, and those need no second search.
        if block is not g or graph_walks.may_hold_tensor_lists(g, utils._is_constant_tensor_list):
            stock(g, block)

    patch.wrap(utils, "_split_tensor_list_constants", split_constants)
