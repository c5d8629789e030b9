"""Gives the C interpreter of the opset-13 rules what it needs from torch."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.onnx import errors
from torch.onnx._internal.torchscript_exporter import jit_utils, symbolic_helper, symbolic_opset9
from torch.onnx._internal.torchscript_exporter._globals import GLOBALS
from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType

from lowerkit import _C
from lowerkit._frames import caller_in
from lowerkit.onnx._opset13 import control_flow, function_bodies, lost_sizes, provenance
from lowerkit.onnx._opset13.control_flow import Context, Value
from lowerkit.onnx._torchscript.graph_walks import outputs_of

Sizes = list[int | None]

_INFER_NODE = "_jit_pass_onnx_node_shape_type_inference"


def refusal(operator: str, cause: str, value: Value = None) -> Exception:
    message = f"Unsupported: ONNX export of operator {operator}: {cause}."
    has_value = isinstance(value, torch.Value)
    error: Exception = (
        errors.SymbolicValueError(message, value)
        if has_value
        else errors.OnnxExporterError(message)
    )
    return error


def _pack_list(g: Context, values: list[Value]) -> Value:
    return g.op("prim::ListConstruct", *values).setType(torch.ListType.ofTensors())


def _retype_unpacked(
    g: Context, source: Value, whole: Value, sizes: Sizes | None, dim: int, are_cuts_fixed: bool
) -> list[Value]:
    """What a list in the source graph is unpacked into. Those values have the traced sizes, or
    none at all. They keep those that cannot vary, and otherwise get the `sizes` of the whole."""
    pieces: list[Value] = []
    if source is None or not sizes:
        return pieces
    for use in source.uses():
        if (node := use.user).kind() == "prim::ListUnpack":
            pieces = list(outputs_of(node))
            for piece in pieces:
                traced, own = piece.isCompleteTensor() and piece.type().sizes(), list(sizes)
                is_known = are_cuts_fixed and traced
                if is_known and provenance.has_fixed_shape(g, whole):
                    continue
                own[dim] = traced[dim] if is_known and sizes[dim] is not None else None
                if (lost := lost_sizes.current.get()) is not None:
                    lost.remember(piece)
                    lost.note_retyped(node)
                piece.setType(whole.type().with_sizes(own))
    return pieces


def _stock(module: Any, name: str) -> Callable[..., Any]:
    """Found at each call, as stock finds it, because other libraries replace these."""
    getattr(module, name)
    return lambda *arguments: getattr(module, name)(*arguments)


_LAYERS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]

# What a rule's CALL can name. Each takes the graph first.
HELPERS: dict[str, Callable[..., Any]] = {
    "slicing_loop": control_flow.slicing_loop,
    "expanding_loop": control_flow.expanding_loop,
    "pad_repeats_if": control_flow.pad_repeats_if,
    "pad_shape_if": control_flow.pad_shape_if,
    "pack_list": _pack_list,
    "retype_unpacked": _retype_unpacked,
    "may_fold_to_zero": provenance.may_fold_to_zero,
    "is_fixed": provenance.is_fixed,
    "has_fixed_shape": provenance.has_fixed_shape,
    "is_made_of_sizes": provenance.is_made_of_sizes,
    "is_in_a_function": function_bodies.is_in_a_function,
    "size": _stock(symbolic_helper, "_size_helper"),
    "reshape": _stock(symbolic_helper, "_reshape_helper"),
    "repeat_each_alike": _stock(symbolic_helper, "_repeat_interleave_single_value_repeat_helper"),
    "quantize": _stock(symbolic_helper, "quantize_helper"),
    "dequantize": _stock(symbolic_helper, "dequantize_helper"),
    "requantize_bias": _stock(symbolic_helper, "requantize_bias_helper"),
    "no_input": _stock(symbolic_opset9, "unused"),
    **{name: _stock(symbolic_opset9, name) for name in ("expand", "linear", "relu", *_LAYERS)},
}

_SCALAR_TYPES = [each for each in JitScalarType if each.onnx_compatible()]

# All that C knows of torch. csrc/python/opset/lowering.h describes each part.
HOST_PARTS = {
    "core": torch._C,
    "settings": GLOBALS,
    "value": torch._C.Value,
    "block": torch._C.Block,
    "tensor_type": torch._C.TensorType,
    "iterable": Iterable,
    "tensor": torch.Tensor,
    "make_tensor": torch.tensor,
    "promote_types": torch.promote_types,
    "default_dtype": torch.get_default_dtype,
    "onnx_types": {
        key: int(each.onnx_type()) for each in _SCALAR_TYPES for key in (each.dtype(), int(each))
    },
    # The plain types come first in torch's list, and win over the quantized ones.
    "dtypes": {int(each.onnx_type()): each.dtype() for each in reversed(_SCALAR_TYPES)},
    "refusal": refusal,
    "note_retyped": lost_sizes.note_retyped,
    # A warning of shape inference is then filed where stock's is.
    "call_inference": caller_in(jit_utils._create_node, _INFER_NODE),
    "helpers": HELPERS,
}
HOST = _C.opset_host(HOST_PARTS)


def lower(operator: str, g: Context, *arguments: Any) -> Any:
    """Adds the operator's nodes to the graph, and returns its value or values."""
    return _C.opset_lower(HOST, g, operator, arguments)
