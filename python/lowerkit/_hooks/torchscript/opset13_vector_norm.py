"""Keeps the dims of a norm over all dims, where `keepdim` asks for them.

The operator has no function of its own at opset 13, but it is what tracing makes of `torch.norm`.
"""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_parameters
from lowerkit._hooks.torchscript import exporter_module
from lowerkit.onnx._opset13 import interpreter

_OPSET = 13
VECTOR_NORM = "aten::linalg_vector_norm"


def install(_: ModuleType, patch: Patch) -> None:
    helpers = exporter_module("symbolic_helper")
    parameters = "g", "self", "ord", "dim", "keepdim", "dtype"
    require_parameters(helpers._linalg_vector_norm_helper, *parameters)

    def norm(stock: Stock, g: Any, *args: Any, **kwargs: Any) -> Any:
        if g.opset < _OPSET or kwargs:
            return stock(g, *args, **kwargs)
        patch.count_step()
        return interpreter.lower(VECTOR_NORM, g, stock, *args)

    patch.wrap(helpers, "_linalg_vector_norm_helper", norm)
