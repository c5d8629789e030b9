"""Does on this machine what PyTorch's NNAPI module does on a device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lowerkit._weights.tensor import to_numpy
from lowerkit.nnapi import _codes
from lowerkit.nnapi._errors import require
from lowerkit.nnapi._simulator.decoding import TENSORS, Model, Operand, decode
from lowerkit.nnapi._simulator.evaluation import evaluate
from lowerkit.nnapi._simulator.kernels import Array
from lowerkit.nnapi._simulator.rules import check_model

_CHANNELS_LAST = 1
_DTYPES = {
    _codes.FLOAT: torch.float32,
    _codes.INT: torch.int32,
    _codes.QUANT8: torch.quint8,
    **dict.fromkeys(_codes.QUANT16, torch.int16),
}


class _Package(NamedTuple):
    words: torch.Tensor
    weights: Sequence[torch.Tensor]
    input_orders: Sequence[int]
    output_orders: Sequence[int]
    # Fills in the flexible sizes, and returns a buffer for each output.
    prepare: Callable[[torch.Tensor, list[torch.Tensor]], list[torch.Tensor]]
    returns_tuple: bool

    def decoded(self) -> Model:
        buffers = [to_numpy(weight).reshape(-1).view(np.uint8) for weight in self.weights]
        model = decode(to_numpy(self.words).tobytes(), buffers)
        counts = len(self.input_orders), len(self.output_orders)
        require(
            counts == (len(model.inputs), len(model.outputs)),
            "each input and output needs a dim order",
        )
        return model


def _unpack(serialized: Any) -> _Package:
    """The words are a copy, so that the next call can choose other flexible sizes."""
    if isinstance(serialized, torch.jit.ScriptModule) and hasattr(serialized, "mod"):
        inner = serialized.mod
        return _Package(
            inner.ser_model.clone(),
            inner.weights,
            inner.inp_mem_fmts,
            inner.out_mem_fmts,
            inner.shape_compute_module.prepare,
            serialized.forward.schema.returns[0].type.kind() == "TupleType",
        )
    if not isinstance(serialized, (tuple, list)) or len(serialized) != 6:
        raise TypeError(
            "expected the six results of serialize_model, or the module that "
            f"convert_model_to_nnapi returns, not a {type(serialized).__name__}"
        )
    if isinstance(serialized[0], torch.jit.ScriptModule):  # the results of process_for_nnapi
        script, blob, weights, input_orders, output_orders, count = serialized
        return _Package(
            blob.clone(), weights, input_orders, output_orders, script.prepare, count >= 0
        )
    words, weights, input_orders, output_orders, lines, count = serialized

    def prepare(blob: torch.Tensor, inputs: list[torch.Tensor]) -> Any:
        head = "def prepare(ser_model: Tensor, args: List[Tensor]) -> List[Tensor]:"
        try:
            unit = torch.jit.CompilationUnit("\n    ".join([head, *lines]) + "\n")
        except RuntimeError as error:
            require(False, f"the load-time script does not compile: {error}")
        return unit.prepare(blob, inputs)

    blob = torch.from_numpy(np.array(words, np.int32))
    return _Package(blob, weights, input_orders, output_orders, prepare, count >= 0)


def _form(operand: Operand, order: int) -> tuple[torch.dtype, tuple[int, ...]]:
    dtype = torch.qint32 if operand.type == _codes.INT and operand.scale else _DTYPES[operand.type]
    shape = operand.shape
    return dtype, (shape[0], shape[-1], *shape[1:-1]) if order == _CHANNELS_LAST else shape


def inputs_of(serialized: Any) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """The dtype and shape of each input, as PyTorch sees them. A flexible size is 0."""
    package = _unpack(serialized)
    model = package.decoded()
    return list(map(_form, (model.operands[x] for x in model.inputs), package.input_orders))


def is_quantized(serialized: Any) -> bool:
    return any(operand.scale for operand in _unpack(serialized).decoded().operands)


def _check_input(index: int, tensor: Any, operand: Operand, order: int) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"input {index} is a {type(tensor).__name__}, not a tensor")
    dtype, shape = _form(operand, order)
    if tensor.dtype != dtype:
        raise TypeError(f"input {index} is {tensor.dtype}, but the model takes {dtype}")
    if tensor.ndim != len(shape) or any(
        size not in (0, given) for size, given in zip(shape, tensor.shape, strict=True)
    ):
        raise ValueError(f"input {index} has shape {tuple(tensor.shape)}; the model takes {shape}")
    if tensor.is_quantized:
        grid = float(np.float32(tensor.q_scale())), tensor.q_zero_point()
        if grid != (operand.scale, operand.zero_point):
            raise ValueError(
                f"input {index} has the scale and zero point {grid}; "
                f"the model takes {operand.scale, operand.zero_point}"
            )


def _output(stored: Array, operand: Operand, order: int, buffer: torch.Tensor) -> torch.Tensor:
    require(
        buffer.dtype == _DTYPES[operand.type] and buffer.numel() >= math.prod(operand.shape),
        f"the script's buffer of {tuple(buffer.shape)} {buffer.dtype} cannot hold an output",
    )
    tensor = torch.from_numpy(np.array(stored.view(np.int16) if stored.itemsize == 2 else stored))
    if buffer.is_quantized:
        tensor = torch._make_per_tensor_quantized_tensor(
            tensor, buffer.q_scale(), buffer.q_zero_point()
        )
    return tensor.permute(0, 3, 1, 2) if order == _CHANNELS_LAST else tensor


def check(serialized: Any) -> None:
    """Check a model's layout, types, scales and wiring against NNAPI's rules.

    Shapes depend on the inputs, so only `run` checks those.

    Args:
        serialized: What `serialize_model` or `convert_model_to_nnapi` returned, ours or stock's.

    Raises:
        InvalidModelError: A rule is broken. The message names the operation or the operand.

    Example:
        >>> x = torch.tensor([-1.0, 2.0])
        >>> module = torch.jit.freeze(torch.jit.trace(torch.nn.ReLU().eval(), x))
        >>> check(serialize_model(module, [x]))
    """
    check_model(_unpack(serialized).decoded())


def api_level(serialized: Any) -> int:
    """The lowest Android API level on which PyTorch can load and run a model. It is 29 or more.

    Args:
        serialized: What `serialize_model` or `convert_model_to_nnapi` returned, ours or stock's.

    Example:
        >>> x = torch.tensor([-1.0, 2.0])
        >>> module = torch.jit.freeze(torch.jit.trace(torch.nn.ReLU().eval(), x))
        >>> api_level(serialize_model(module, [x]))
        29
    """
    return check_model(_unpack(serialized).decoded())


def run(serialized: Any, *inputs: torch.Tensor) -> Any:
    """Check a model against NNAPI's rules, and evaluate it with NumPy, without a device.

    Args:
        serialized: What `serialize_model` or `convert_model_to_nnapi` returned, ours or stock's.
        *inputs: The inputs of the PyTorch model. Their shapes are NCHW in either layout.

    Returns:
        A tensor or a tuple of tensors, as the PyTorch model does.

    Raises:
        InvalidModelError: A rule is broken. The message names the operation or the operand.

    Example:
        >>> x = torch.tensor([-1.0, 2.0])
        >>> module = torch.jit.freeze(torch.jit.trace(torch.nn.ReLU().eval(), x))
        >>> run(serialize_model(module, [x]), x)
        tensor([0., 2.])
    """
    package = _unpack(serialized)
    model = package.decoded()
    check_model(model)
    if len(inputs) != len(model.inputs):
        raise TypeError(f"the model takes {len(model.inputs)} inputs, but {len(inputs)} were given")
    arrays = []
    for index, (tensor, order) in enumerate(zip(inputs, package.input_orders, strict=True)):
        operand = model.operands[model.inputs[index]]
        _check_input(index, tensor, operand, order)
        array = to_numpy(tensor, (0, 2, 3, 1) if order == _CHANNELS_LAST else None)
        arrays.append(array.view(TENSORS[operand.type]))
    try:
        with torch.jit.optimized_execution(False):
            buffers = package.prepare(package.words, list(inputs))
    except (torch.jit.Error, RuntimeError) as error:
        cause = str(error).strip().rpartition("Error: ")[2]
        raise ValueError(f"the model does not take inputs of these sizes: {cause}") from None
    model = package.decoded()
    results = zip(
        evaluate(model, arrays), model.outputs, package.output_orders, buffers, strict=True
    )
    outputs = tuple(
        _output(stored, model.operands[index], order, buffer)
        for stored, index, order, buffer in results
    )
    return outputs if package.returns_tuple else outputs[0]
