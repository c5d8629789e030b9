"""Which weights shape inference is known not to read."""

import collections
from collections.abc import Callable
from typing import Any

from onnx import ModelProto, TensorProto, defs

from lowerkit.onnx._file import protos
from lowerkit.onnx._io import outline

_ALL = 1 << 31
# How many of a standard operator's first inputs matter only by their shape and type. For any
# other operator that onnx knows, all inputs count as read.
_UNREAD_INPUTS = dict.fromkeys(
    """
    Add And Attention BatchNormalization Cast CastLike Concat Conv ConvInteger ConvTranspose
    DequantizeLinear Div Einsum Equal Flatten GRU Gather GatherElements GatherND Gemm Greater
    Identity InstanceNormalization LSTM LayerNormalization Less MatMul MatMulInteger Max Mean Min
    Mul Or PRelu Pow QLinearConv QLinearMatMul QuantizeLinear RMSNormalization RNN RotaryEmbedding
    Shape Sub Sum Transpose Where
    """.split(),  # noqa: SIM905
    _ALL,
) | dict.fromkeys(["Expand", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"], 1)
# Inference follows such values through operators, in case they become a shape.
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)


def _unread_inputs(domain: Any, op_type: Any) -> int:
    if not isinstance(domain, str) or not isinstance(op_type, str):  # bytes that are not UTF-8
        return 0
    is_standard = domain in protos.STANDARD_DOMAINS
    if not (defs.has(op_type, domain) or (is_standard and defs.has(op_type))):
        return _ALL
    return _UNREAD_INPUTS.get(op_type, 0) if is_standard else 0


def _read_names(model: ModelProto, bodies: list[Any]) -> set[str]:
    """Scopes do not count: a name that is read in one graph or function is read in all."""
    functions, arguments = collections.defaultdict(list), collections.defaultdict(list)
    for function in model.functions:
        functions[function.name].append(function.input[:])
    unread: dict[tuple[str, str], int] = {}
    pending: list[str] = []
    for body in bodies:
        for node in body.node:
            if (key := (node.domain, node.op_type)) not in unread:
                unread[key] = _unread_inputs(*key)
            if unread[key] != _ALL:
                pending += node.input[unread[key] :]
            if key[1] in functions:
                for position, name in enumerate(node.input):
                    arguments[key[1], position].append(name)
    parameters = collections.defaultdict(list)
    for name, overloads in functions.items():
        for inputs in overloads:
            for position, parameter in enumerate(inputs):
                parameters[parameter].append((name, position))
    for name in pending:  # what a function reads, its callers' arguments give it
        for place in parameters.pop(name, ()):
            pending += arguments.pop(place, ())
    return set(pending)


def is_unread_in(model: ModelProto) -> Callable[[outline.Weight], bool]:
    bodies = [body for body, _ in outline.bodies(model)]
    read = _read_names(model, bodies)
    # By id, so the tensors are kept too: protobuf gives one object for each while it lives.
    unread = {}
    for body in bodies:
        for tensor in getattr(body, "initializer", ()):
            if tensor.name not in read:
                unread[id(tensor)] = tensor
        for node in body.node:
            if protos.is_standard(node, "Constant") and read.isdisjoint(node.output[:]):
                unread.update((id(each.t), each.t) for each in node.attribute[:])
    return lambda weight: (
        id(weight.tensor) in unread and weight.tensor.data_type not in _INDEX_TYPES
    )
