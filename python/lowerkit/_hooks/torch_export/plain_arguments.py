"""Turns a call's proxies and numbers into a node's arguments without twenty type checks each."""

from types import ModuleType
from typing import Any

import torch
from torch.fx import Proxy
from torch.fx.experimental import proxy_tensor

from lowerkit._hooks.contract import Patch, Stock, this_thread

_AS_THEY_ARE = frozenset([int, float, bool, type(None), torch.dtype, torch.device, torch.layout])


def install(_: ModuleType, patch: Patch) -> None:
    def build(stock: Stock) -> Stock:
        def create_arg(tracer: Any, argument: Any) -> Any:
            kind = type(argument)
            if this_thread.scope is None:
                return stock(tracer, argument)
            if kind is Proxy:
                patch.count_step()
                return argument.node
            if kind in _AS_THEY_ARE:
                return argument
            if kind is tuple or kind is list:
                return kind([tracer.create_arg(item) for item in argument])
            return {} if kind is dict and not argument else stock(tracer, argument)

        return create_arg

    patch.layer(proxy_tensor.PythonKeyTracer, "create_arg", build)
