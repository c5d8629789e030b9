"""torch.backends._nnapi.serializer, with its names and signatures, on a lowering in C."""

import array
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lowerkit import _C
from lowerkit.nnapi._codes import (
    FLOAT,
    INT,
    QUANT8,
    NNAPI_FuseCode,
    NNAPI_OperandCode,
    NNAPI_OperationCode,
    OperandValueSourceType,
    TorchScalarTypes,
)
from lowerkit.nnapi._convert.extensions import overrides_in
from lowerkit.nnapi._convert.operands import (
    ConvPoolArgs2d,
    DimOrder,
    Operand,
    approx_equal,
    broadcast_shapes,
    change_element,
    fix_shape,
    flex_name,
    get_conv_pool_shape,
    reverse_map_dim,
    tensor_size,
)
from lowerkit.nnapi._convert.records import Records
from lowerkit.nnapi._convert.sources import source_of
from lowerkit.nnapi._errors import ConversionError, Problem
from lowerkit.settings import get_num_threads

__all__ = [
    "ConvPoolArgs2d",
    "DimOrder",
    "NNAPI_FuseCode",
    "NNAPI_OperandCode",
    "NNAPI_OperationCode",
    "Operand",
    "OperandValueSourceType",
    "Serialized",
    "TorchScalarTypes",
    "_NnapiSerializer",
    "approx_equal",
    "broadcast_shapes",
    "change_element",
    "fix_shape",
    "flex_name",
    "get_conv_pool_shape",
    "reverse_map_dim",
    "serialize_model",
    "tensor_size",
]

_AT_INPUT, _AT_NODE, _AT_OUTPUT = range(3)
# In bytes: up to here, one call that copies beats the four that do not.
_CHEAPER_TO_COPY = 16384
_TEMPLATE_TYPES = {FLOAT: "float32", INT: "int32"}
_QUANTIZED_TYPES = {QUANT8: torch.quint8, INT: torch.qint32}


class Serialized(NamedTuple):
    """The result of `serialize_model`: stock's six values, with names.

    Attributes:
        model: The operands and operations, as 32-bit words.
        weights: The constant tensors, to which `model` refers by position.
        input_dim_orders, output_dim_orders: The value of each tensor's `DimOrder`.
        script: The body of a TorchScript function of (ser_model, args). At load time it fills in
            the flexible sizes, and returns a buffer for each output.
        output_count: The number of outputs, or -1 for one tensor that is not in a tuple.

    Example:
        >>> x = torch.tensor([-1.0, 2.0])
        >>> module = torch.jit.freeze(torch.jit.trace(torch.nn.ReLU().eval(), x))
        >>> words, weights, *_ = serialize_model(module, [x])
    """

    model: "array.array[int]"
    weights: list[torch.Tensor]
    input_dim_orders: list[int]
    output_dim_orders: list[int]
    script: list[str]
    output_count: int


def is_frozen(module: object) -> bool:
    """Whether torch.jit.freeze has made the module. Freezing removes the attribute `training`."""
    return isinstance(module, torch.jit.ScriptModule) and not module._c.hasattr("training")


def _graph_of(module: Any, input_count: int) -> Any:
    if not is_frozen(module):
        is_script = isinstance(module, torch.jit.ScriptModule)
        found = "it is not frozen" if is_script else f"it is a {type(module).__name__}"
        cause = f"{found}; pass torch.jit.freeze(torch.jit.trace(model.eval(), inputs))"
        raise ConversionError(Problem("the module", cause))
    graph = module.graph
    expected = graph.param_node().outputsSize() - 1
    if input_count != expected:
        cause = f"it takes {expected} inputs, but {input_count} were given"
        raise ConversionError(Problem("the module", cause))
    return graph


def _problems(found: Sequence[tuple[int, int, str]], origins: Sequence[Any]) -> list[Problem]:
    return [
        Problem(origins[index].kind(), cause, source_of(origins[index]))
        if place == _AT_NODE
        else Problem(f"{'input' if place == _AT_INPUT else 'output'} {index}", cause)
        for place, index, cause in found
    ]


def _weight(
    data: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    kind: int,
    scale: float,
    zero_point: int,
) -> Any:
    """Wraps a weight's memory in a tensor of the type that the loader expects.

    `data` is an array that C has filled, or the model's own tensor if its bytes were in order.
    """
    is_copy = type(data) is np.ndarray
    tensor = torch.from_numpy(data) if is_copy else data
    if not scale or kind not in _QUANTIZED_TYPES:
        return tensor if is_copy else tensor.as_strided(shape, strides)
    if is_copy and data.nbytes <= _CHEAPER_TO_COPY:
        return torch._make_per_tensor_quantized_tensor(tensor, scale, zero_point)
    quantized = torch._empty_affine_quantized(
        (0,), scale=scale, zero_point=zero_point, dtype=_QUANTIZED_TYPES[kind], device="cpu"
    )
    return quantized.set_(tensor.untyped_storage(), tensor.storage_offset(), shape, strides)


def _chosen_sizes(index: int, computed: Sequence[str], chosen: Any) -> list[str]:
    """In `return_shapes`, 0 keeps the computed size, and -1 leaves it to the run."""
    try:
        sizes = [int(operator.index(size)) for size in chosen]
    except TypeError:
        sizes = []
    if len(sizes) != len(computed) or not all(-1 <= size < 2**31 for size in sizes):
        cause = f"it must be {len(computed)} integers from -1 up, within int32, not {chosen!r}"
        raise ConversionError(Problem(f"return_shapes[{index}]", cause))
    return [str(max(size, 0)) if size else ours for size, ours in zip(sizes, computed, strict=True)]


def _template(sizes: Sequence[str], kind: int, scale: float, zero_point: int) -> str:
    """The script's expression for a tensor that can take an output. Its form is stock's."""
    shape = f"({','.join(sizes)},)"
    if kind != QUANT8:
        return f"torch.zeros({shape}, dtype=torch.{_TEMPLATE_TYPES.get(kind, 'int16')}),"
    grid = f"scale={scale!r}, zero_point={zero_point}, dtype=torch.quint8"
    return f"torch.quantize_per_tensor(torch.zeros(1), {grid}).expand({shape}).contiguous(),"


class _NnapiSerializer:
    """Our conversion, for `serializer=` in torch.backends._nnapi.prepare. It can be used again.

    Args:
        config, use_int16_for_qint16: As for `serialize_model`.

    Example:
        >>> serializer = _NnapiSerializer({"exact_quantize": True})
    """

    _exact_quantize = False

    def __init__(self, config: object, use_int16_for_qint16: bool = False) -> None:
        self._exact_quantize = isinstance(config, Mapping) and bool(config.get("exact_quantize"))
        self.use_int16_for_qint16 = use_int16_for_qint16

    def serialize_model(
        self, model: Any, inputs: Any, return_shapes: Sequence[Sequence[int]] | None = None
    ) -> Serialized:
        """Convert `model`, with `inputs` and `return_shapes` as for the function of this name."""
        if overridden := overrides_in(dir(self)):
            cause = (
                f"it has {', '.join(overridden)}, which a lowering in C cannot use; derive it "
                "from the class in torch.backends._nnapi.serializer"
            )
            raise ConversionError(Problem("the serializer", cause))
        examples = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
        graph = _graph_of(model, len(examples))
        records = Records(self.use_int16_for_qint16, exact_quantize=self._exact_quantize)
        result = records.walk(model, graph, examples)
        tables = tuple(records.values), tuple(records.inputs), tuple(records.nodes)
        found, lowered = _C.nnapi_lower(*tables, result, get_num_threads())
        if found:
            records = Records(self.use_int16_for_qint16, keeps_origins=True)
            records.walk(model, graph, examples)
        problems = _problems(found, records.origins)
        returned = graph.return_node().input().type().kind()
        if returned == "ListType":
            problems.append(Problem("the module", "it returns a list; return a tuple"))
        if problems or lowered is None:
            raise ConversionError(*problems)

        blob, weights, script, outputs = lowered
        if return_shapes is not None and len(return_shapes) != len(outputs):
            cause = f"it has {len(return_shapes)} shapes for {len(outputs)} outputs"
            raise ConversionError(Problem("return_shapes", cause))
        templates = []
        for index, (sizes, kind, scale, zero_point, _) in enumerate(outputs):
            shape = _chosen_sizes(index, sizes, return_shapes[index]) if return_shapes else sizes
            templates.append(_template(shape, kind, scale, zero_point))
        return Serialized(
            array.array("i", blob),
            [_weight(*weight) if type(weight) is tuple else weight for weight in weights],
            [int(record[-1]) for record in records.inputs],
            [output[-1] for output in outputs],
            [*script.splitlines(), "return [", *templates, "]"],
            len(outputs) if returned == "TupleType" else -1,
        )


def serialize_model(
    module: Any,
    inputs: Any,
    *,
    config: object = None,
    return_shapes: Sequence[Sequence[int]] | None = None,
    use_int16_for_qint16: bool = False,
) -> Serialized:
    """Convert a frozen TorchScript module to the model that PyTorch's NNAPI loader reads.

    Args:
        module: The result of `torch.jit.freeze`.
        inputs: An example of each input, which gives its dtype and shape. A size of 0 is flexible:
            the first call on the device settles it. `example.nnapi_nhwc = True` asks for
            channels-last.
        config: `{"exact_quantize": True}` makes quantize_per_tensor round as PyTorch does.
        return_shapes: A shape for each output. 0 keeps the computed size, and -1 leaves it open
            until the model runs.
        use_int16_for_qint16: Whether an int16 tensor stands for one of NNAPI's 16-bit types.

    Raises:
        ConversionError: NNAPI cannot express the model. It lists every node that is at fault.

    Example:
        >>> x = torch.tensor([-1.0, 2.0])
        >>> module = torch.jit.freeze(torch.jit.trace(torch.nn.ReLU().eval(), x))
        >>> serialize_model(module, [x]).input_dim_orders
        [0]
    """
    serializer = _NnapiSerializer(config, use_int16_for_qint16)
    return serializer.serialize_model(module, inputs, return_shapes)
