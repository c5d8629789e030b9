"""Hides from shape inference the weights that cannot affect a shape. It would copy them twice."""

from types import ModuleType
from typing import Any

import torch

from lowerkit._frames import as_if_direct
from lowerkit._hooks.contract import Patch, Stock, require_mentions, this_thread
from lowerkit.onnx._torchscript import weight_steps

_INFER_SHAPES = "_jit_pass_onnx_graph_shape_type_inference"


def install(host: ModuleType, patch: Patch) -> None:
    require_mentions(host._model_to_graph, [_INFER_SHAPES])

    def infer_shapes(stock: Stock, graph: Any, params: Any, *args: Any) -> Any:
        if this_thread.scope is not None:
            params = weight_steps.params_for_shape_inference(graph, params)
            patch.count_step()
        return as_if_direct(stock)(graph, params, *args)

    patch.wrap(torch._C, _INFER_SHAPES, infer_shapes)
