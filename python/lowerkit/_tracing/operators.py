"""The operators whose schemas can be trusted, and whose fake kernels keep no state."""

import functools
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor

# ExecuTorch hides an operator from decomposition behind a twin in the last of these.
_NAMESPACES = frozenset(["aten", "prims", "EDGE_DO_NOT_DECOMP"])
# By id, the quantizing operators whose fake kernels a hook has checked. Those that map to True take
# a scale and a zero point after their tensor, which those kernels never read.
QUANTIZING: dict[int, bool] = {}
SCALING = slice(1, 3)


def is_built_in(target: Any) -> bool:
    is_operator = type(target) is torch._ops.OpOverload
    return is_operator and (target.namespace in _NAMESPACES or id(target) in QUANTIZING)


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether torch computes it from other operators, which it may choose anew for each call."""
    return bool(torch._C._dispatch_has_kernel(op.name()) and op._can_decompose())


@functools.cache
def may_alias(op: Any) -> bool:
    """Whether a result may be an argument, or a view of one."""
    return any(result.alias_info is not None for result in op._schema.returns) or is_composite(op)


def without_scaling(op: Any, args: Any) -> Any:
    """The arguments that a result's layout depends on. Each quantized layer has its own scale."""
    if not QUANTIZING.get(id(op)) or len(args) < SCALING.stop:
        return args
    scale, zero_point = args[SCALING]
    is_plain = type(scale) is float and type(zero_point) is int and zero_point.bit_length() < 64
    return (args[0], None, None, *args[SCALING.stop :]) if is_plain else args


@functools.cache
def keeps_inputs(target: Any) -> bool:
    """Whether the tracer gives the operator's nodes an entry with copies of their inputs."""
    return bool(proxy_tensor._should_save_eager_input_vals(target))


@functools.cache
def written_arguments(target: Any) -> tuple[tuple[int, str], ...]:
    # Unlike the schema itself, this knows that batch norm updates its statistics.
    info = torch._C._SchemaInfo(target._schema)
    arguments = enumerate(target._schema.arguments)
    return tuple((at, arg.name) for at, arg in arguments if info.is_mutable(arg.name))
