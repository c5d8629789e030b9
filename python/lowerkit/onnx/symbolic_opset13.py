"""torch.onnx.symbolic_opset13, with its names and signatures. The rules are in csrc/opset."""

from collections.abc import Callable
from typing import Any

from lowerkit import _extras

_extras.require("onnx", "torch")

from lowerkit.onnx._opset13 import docstrings, interpreter

Context = Any  # stock's `g`
Symbolic = Callable[..., Any]


def softmax(g: Context, input: Any, dim: Any, dtype: Any = None) -> Any:
    return interpreter.lower("aten::softmax", g, input, dim, dtype)


def log_softmax(g: Context, input: Any, dim: Any, dtype: Any = None) -> Any:
    return interpreter.lower("aten::log_softmax", g, input, dim, dtype)


def frobenius_norm(g: Context, self: Any, dim: Any = None, keepdim: Any = False) -> Any:
    return interpreter.lower("aten::frobenius_norm", g, self, dim, keepdim)


def split(g: Context, self: Any, split_size_or_sizes: Any, dim: Any, _outputs: Any = None) -> Any:
    return interpreter.lower("aten::split", g, self, split_size_or_sizes, dim, _outputs)


def split_with_sizes(
    g: Context, self: Any, split_sizes: Any, dim: Any, _outputs: Any = None
) -> Any:
    return interpreter.lower("aten::split_with_sizes", g, self, split_sizes, dim, _outputs)


def unsafe_split(
    g: Context, self: Any, split_size_or_sizes: Any, dim: Any, _outputs: Any = None
) -> Any:
    return interpreter.lower("aten::unsafe_split", g, self, split_size_or_sizes, dim, _outputs)


def unsafe_split_with_sizes(
    g: Context, self: Any, split_sizes: Any, dim: Any, _outputs: Any = None
) -> Any:
    return interpreter.lower("aten::unsafe_split_with_sizes", g, self, split_sizes, dim, _outputs)


def tensor_split(
    g: Context, self: Any, indices_or_sections: Any, dim: Any, _outputs: Any = None
) -> Any:
    return interpreter.lower("aten::tensor_split", g, self, indices_or_sections, dim, _outputs)


def unbind(g: Context, self: Any, dim: Any = 0, _outputs: Any = None) -> Any:
    return interpreter.lower("aten::unbind", g, self, dim, _outputs)


def unsafe_chunk(g: Context, self: Any, chunks: Any, dim: Any, _outputs: Any = None) -> Any:
    return interpreter.lower("aten::unsafe_chunk", g, self, chunks, dim, _outputs)


def nonzero_numpy(g: Context, input: Any, _outputs: Any = None) -> Any:
    return interpreter.lower("aten::nonzero_numpy", g, input, _outputs)


def where(
    g: Context, condition: Any, self: Any = None, other: Any = None, _outputs: Any = None
) -> Any:
    return interpreter.lower("aten::where", g, condition, self, other, _outputs)


def fake_quantize_per_channel_affine(
    g: Context,
    inputs: Any,
    scale: Any,
    zero_point: Any,
    axis: Any,
    quant_min: Any = -128,
    quant_max: Any = 127,
) -> Any:
    arguments = inputs, scale, zero_point, axis, quant_min, quant_max
    return interpreter.lower("aten::fake_quantize_per_channel_affine", g, *arguments)


def fake_quantize_per_tensor_affine(
    g: Context,
    inputs: Any,
    scale: Any,
    zero_point: Any,
    quant_min: Any = -128,
    quant_max: Any = 127,
) -> Any:
    arguments = inputs, scale, zero_point, quant_min, quant_max
    return interpreter.lower("aten::fake_quantize_per_tensor_affine", g, *arguments)


def unflatten(g: Context, input: Any, dim: Any, unflattened_size: Any) -> Any:
    return interpreter.lower("aten::unflatten", g, input, dim, unflattened_size)


def tile(g: Context, self: Any, dims: Any) -> Any:
    return interpreter.lower("aten::tile", g, self, dims)


def repeat_interleave(
    g: Context, self: Any, repeats: Any, dim: Any = None, output_size: Any = None
) -> Any:
    return interpreter.lower("aten::repeat_interleave", g, self, repeats, dim)


def diagonal(g: Context, self: Any, offset: Any, dim1: Any, dim2: Any) -> Any:
    return interpreter.lower("aten::diagonal", g, self, offset, dim1, dim2)


def _reduce_op_symbolic(onnx_op_name: str) -> Symbolic:
    def symbolic(g: Context, self: Any, dim: Any = None, keepdim: Any = None) -> Any:
        return interpreter.lower("aten::sum", g, self, dim, keepdim, None, onnx_op_name)

    return symbolic


def _reduce_with_dtype(onnx_op: str, name: str) -> Symbolic:
    def reduce(g: Context, *args: Any) -> Any:
        match args:
            case (self, dtype):
                return interpreter.lower("aten::sum", g, self, None, None, dtype, onnx_op)
            case (self, dim, keepdim, dtype):
                return interpreter.lower("aten::sum", g, self, dim, keepdim, dtype, onnx_op)
        raise interpreter.refusal(f"aten::{name}", f"it has no form with {len(args)} arguments")

    return reduce


# Takes (g, self, dtype) or (g, self, dim, keepdim, dtype).
sum = _reduce_with_dtype("ReduceSum", "sum")


def _named(name: str, symbolic: Symbolic) -> Symbolic:
    symbolic.__name__ = symbolic.__qualname__ = f"quantized_{name}"
    return symbolic


def _linear(name: str) -> Symbolic:
    def symbolic(
        g: Context, q_input: Any, q_weight: Any, bias: Any, op_scale: Any, op_zero_point: Any
    ) -> Any:
        arguments = q_input, q_weight, bias, op_scale, op_zero_point
        return interpreter.lower(f"quantized::{name}", g, *arguments)

    return _named(name, symbolic)


def _conv(name: str) -> Symbolic:
    def symbolic(
        g: Context,
        q_input: Any,
        q_weight: Any,
        bias: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any,
        op_scale: Any,
        op_zero_point: Any,
    ) -> Any:
        geometry = stride, padding, dilation, groups
        arguments = q_input, q_weight, bias, *geometry, op_scale, op_zero_point
        return interpreter.lower(f"quantized::{name}", g, *arguments)

    return _named(name, symbolic)


def _conv_transpose(name: str) -> Symbolic:
    def symbolic(
        g: Context,
        q_input: Any,
        q_weight: Any,
        bias: Any,
        stride: Any,
        padding: Any,
        output_padding: Any,
        dilation: Any,
        groups: Any,
        op_scale: Any,
        op_zero_point: Any,
    ) -> Any:
        geometry = stride, padding, output_padding, dilation, groups
        arguments = q_input, q_weight, bias, *geometry, op_scale, op_zero_point
        return interpreter.lower(f"quantized::{name}", g, *arguments)

    return _named(name, symbolic)


quantized_linear = _linear("linear")
quantized_linear_relu = _linear("linear_relu")
quantized_conv1d = _conv("conv1d")
quantized_conv2d = _conv("conv2d")
quantized_conv3d = _conv("conv3d")
quantized_conv1d_relu = _conv("conv1d_relu")
quantized_conv2d_relu = _conv("conv2d_relu")
quantized_conv3d_relu = _conv("conv3d_relu")
quantized_conv_transpose1d = _conv_transpose("conv_transpose1d")
quantized_conv_transpose2d = _conv_transpose("conv_transpose2d")
quantized_conv_transpose3d = _conv_transpose("conv_transpose3d")

docstrings.attach(globals())
