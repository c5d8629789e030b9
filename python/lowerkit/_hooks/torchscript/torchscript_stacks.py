"""Takes lowerkit's frames out of the stacks that `verbose=True` writes into a model."""

from types import ModuleType
from typing import Any

import torch

from lowerkit._frames import as_if_direct
from lowerkit._hooks.contract import Patch, Stock, require_mentions
from lowerkit.onnx._torchscript import stacks

# The position of `strip_doc_string` among the arguments of `Graph._export_onnx`.
_STRIPS_STACKS = 5


def install(host: ModuleType, patch: Patch) -> None:
    require_mentions(host._export, ["_export_onnx"])

    def encode(stock: Stock, graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = as_if_direct(stock)(graph, *args, **kwargs)
        if len(args) <= _STRIPS_STACKS or args[_STRIPS_STACKS]:
            return result
        patch.count_step()
        return stacks.without_our_frames(result[0]), *result[1:]

    patch.wrap(torch._C.Graph, "_export_onnx", encode)
