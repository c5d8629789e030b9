"""The keys of calls. The C in `csrc/python/tracing/keys.c` writes them."""

import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental.sym_node import SymNode

from lowerkit import _C
from lowerkit._tracing.values import Value

_HOST = _C.key_host(
    {
        "node_type": Node,
        "value_type": Value,
        "fake_type": FakeTensor,
        "sym_int": torch.SymInt,
        "sym_bool": torch.SymBool,
        "sym_node": SymNode,
        "device_type": torch.device,
        "dtype_type": torch.dtype,
        "layout_type": torch.layout,
        "memory_format_type": torch.memory_format,
        "strided": torch.strided,
        "dispatch_keys": torch._C._dispatch_keys,
    }
)


def key_writer() -> Any:
    """`_C.call_key` for one table. Its keys cannot be compared with those of another."""
    return functools.partial(_C.call_key, _HOST, {})


def why_unkeyable(argument: Any) -> str:
    if type(argument) is Value:
        stale = "a tensor that has yet to see a write"
        return argument.family.unkeyable or (argument.reason if argument.layout is None else stale)
    if isinstance(argument, torch.Tensor):
        return "a tensor subclass or a constant"
    if isinstance(argument, torch.SymInt | torch.SymBool):
        return "a size depends on data"
    return f"an argument of type {type(argument).__name__}"
