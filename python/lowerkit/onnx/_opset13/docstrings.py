"""Writes the docstrings of `symbolic_opset13`, whose functions differ only in their arguments."""

import inspect
from collections.abc import Mapping
from typing import Any

_MEANINGS = {
    "g": "The exporter's context, to which the nodes are added.",
    "input self inputs": "The input tensor.",
    "args": "The input tensor, then `dim` and `keepdim` if there are any, then `dtype`.",
    "dim axis": "The axis or axes to work along.",
    "dim1 dim2": "An axis of the plane that holds the diagonal.",
    "offset": "How far above the main diagonal it lies.",
    "dtype": "The result's type, or None for the input's.",
    "keepdim": "Whether the reduced axes stay, with size 1.",
    "split_size_or_sizes": "The length of each piece, or a list of lengths.",
    "split_sizes": "The lengths of the pieces.",
    "indices_or_sections": "Where to cut, or the number of pieces.",
    "chunks": "The number of pieces.",
    "_outputs": "The number of results that the node has, or None if it gives a list.",
    "condition": "Where to take `self`. With no other argument, the result is its indices.",
    "other": "The values for where the condition is false.",
    "scale zero_point": "A parameter of the quantization.",
    "quant_min quant_max": "An end of the quantized range.",
    "unflattened_size": "The sizes that take the axis's place.",
    "dims": "The number of copies along each axis.",
    "repeats": "The number of copies of each element.",
    "output_size": "The result's length along the axis, if it is known.",
    "q_input q_weight": "A quantized tensor, as a tuple of values, scale and zero point.",
    "bias": "The bias, in floats.",
    "stride padding output_padding dilation groups": "As for torch's convolution.",
    "op_scale op_zero_point": "A parameter of the result's quantization.",
}
_BY_NAME = {name: meaning for names, meaning in _MEANINGS.items() for name in names.split()}

_TEMPLATE = """Lower `{operator}` to ONNX nodes of opset 13 or later. The exporter calls it.

Args:
{arguments}

Example:
    >>> torch.onnx.register_custom_op_symbolic("{operator}", {name}, 13)
    >>> torch.onnx.unregister_custom_op_symbolic("{operator}", 13)
"""


def attach(module: Mapping[str, Any]) -> None:
    """Gives a docstring to each public function in the module's globals."""
    for name, function in module.items():
        if inspect.isfunction(function) and not name.startswith("_"):
            is_quantized = name.startswith("quantized_")
            operator = name.replace("_", "::", 1) if is_quantized else f"aten::{name}"
            lines = [f"    {n}: {_BY_NAME[n]}" for n in inspect.signature(function).parameters]
            function.__doc__ = _TEMPLATE.format(
                operator=operator, name=name, arguments="\n".join(lines)
            )
