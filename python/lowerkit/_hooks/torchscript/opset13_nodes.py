"""Makes the nodes of `g.op` in C."""

from types import ModuleType
from typing import Any

from lowerkit import _C
from lowerkit._hooks.contract import (
    Patch,
    require_fingerprint,
    require_mentions,
    require_parameters,
)
from lowerkit._hooks.torchscript import exporter_module
from lowerkit.onnx._opset13 import interpreter

_REPLACED = ["_add_op", "_const_if_tensor", "_create_node", "_is_onnx_list", "_add_attribute"]
_FINGERPRINTS = {"0464aa116c": "torch 2.9 to 2.10", "d54d685b94": "torch 2.11 to 2.16"}


def install(_: ModuleType, patch: Patch) -> None:
    jit_utils = exporter_module("jit_utils")
    require_parameters(jit_utils._add_op, "graph_context", "opname", "args", "outputs", "kwargs")
    require_mentions(jit_utils.GraphContext.op, ["_add_op"])
    require_fingerprint(jit_utils, _REPLACED, _FINGERPRINTS)

    def add_op(graph_context: Any, opname: str, *args: Any, outputs: int = 1, **kwargs: Any) -> Any:
        patch.count_call()
        return _C.opset_add_node(interpreter.HOST, graph_context, opname, args, outputs, kwargs)

    patch.replace(jit_utils, "_add_op", add_op)
