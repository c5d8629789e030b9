"""Makes the nodes of `g.op` in C."""

from types import ModuleType
from typing import Any

import torch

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


def _inference_would_crash(args: tuple[Any, ...]) -> bool:
    """For a Reshape. Until the whole graph is lowered, torch takes the joined pieces of a list to
    have a size of 0. To find a -1, it then divides by that size if a 0 copies it."""
    if [type(arg) for arg in args] != [torch.Value] * 2:
        return False
    join, shape = (arg.node() for arg in args)
    if join.kind() != "onnx::Concat" or shape.kind() != "onnx::Constant":
        return False
    wanted, rank = shape.t("value").flatten().tolist(), args[0].type().dim()
    if not rank or any(piece.node().kind() != "prim::ListUnpack" for piece in join.inputs()):
        return False
    axis = join.i("axis") % rank
    return -1 in wanted and wanted[axis : axis + 1] == [0]


def install(_: ModuleType, patch: Patch) -> None:
    jit_utils = exporter_module("jit_utils")
    require_parameters(jit_utils._add_op, "graph_context", "opname", "args", "outputs", "kwargs")
    require_mentions(jit_utils.GraphContext.op, ["_add_op"])
    require_fingerprint(jit_utils, _REPLACED, _FINGERPRINTS)

    settings = exporter_module("utils").GLOBALS

    def add_op(graph_context: Any, opname: str, *args: Any, outputs: int = 1, **kwargs: Any) -> Any:
        patch.count_call()
        parts = interpreter.HOST, graph_context, opname, args, outputs, kwargs
        if opname != "Reshape" or not _inference_would_crash(args):
            return _C.opset_add_node(*parts)
        infers, settings.onnx_shape_inference = settings.onnx_shape_inference, False
        try:
            return _C.opset_add_node(*parts)
        finally:
            settings.onnx_shape_inference = infers

    patch.replace(jit_utils, "_add_op", add_op)
