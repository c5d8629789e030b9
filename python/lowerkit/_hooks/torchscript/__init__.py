"""Hooks on the TorchScript exporter, which `torch.onnx.export(dynamo=False)` runs.

One of lowerkit's own modules may be what is importing torch.onnx when these are installed. So a
hook reads the names in such a module only when it is called.
"""

import functools
import importlib
from types import ModuleType

from lowerkit._hooks.contract import Patch, Slot, Stock, UnknownHostError
from lowerkit._hooks.contract.patch import Serve


def exporter_module(name: str) -> ModuleType:
    return importlib.import_module(f"torch.onnx._internal.torchscript_exporter.{name}")


def wrap_symbolic(patch: Patch, operator: str, opset: int, serve: Serve) -> tuple[Stock, Stock]:
    """Registers `serve(stock, ...)` in place of stock's function. Returns stock's, and ours."""
    group = exporter_module("registration").registry.get_function_group(operator)
    if group is None or not group._functions.in_base(opset):
        raise UnknownHostError(f"{operator} has no function of its own at opset {opset}")
    versions = group._functions
    stock = versions._base[opset]
    ours = patch.wrapper(stock, serve)
    # Users' functions are overrides, which the registry keeps above its base.
    set_base = functools.partial(versions.set_base, opset)
    patch.put(Slot((id(versions), opset), lambda: versions._base[opset], set_base), ours)
    return stock, ours
