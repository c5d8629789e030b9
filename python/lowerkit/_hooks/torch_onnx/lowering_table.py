"""Fills the table of ONNX lowerings without parsing their source."""

import contextvars
import functools
import inspect
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import (
    Patch,
    Stock,
    UnknownHostError,
    attribute,
    require_mentions,
    setting,
)

# Whether this thread is inside ONNXRegistry.from_torchlib.
_fills_table = contextvars.ContextVar("fills_table", default=False)


def install(host: ModuleType, patch: Patch) -> None:
    import onnxscript

    from lowerkit.onnx._dynamo import lowering_table

    table, traced = host._registration, onnxscript.TracedOnnxFunction
    owner, infer = table._schemas, "op_signature_from_function"
    if not hasattr(owner, infer):  # torch 2.9
        owner, infer = owner.OpSignature, "from_function"
    require_mentions(table.OnnxDecompMeta.__post_init__, ["_schemas", infer])
    parse = inspect.getattr_static(traced, "function_ir")
    if not isinstance(parse, property):
        raise UnknownHostError("TracedOnnxFunction.function_ir is not a property")

    def fill_table(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        patch.count_step()
        with setting(_fills_table, True):
            return stock(*args, **kwargs)

    def function_ir(function: Any) -> Any:
        if _fills_table.get():
            return lowering_table.parsed_source(parse.__get__, function)
        return parse.__get__(function)

    def signature(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        if not _fills_table.get():
            return stock(*args, **kwargs)
        if inspect.isclass(owner):
            stock, args = functools.partial(stock, args[0]), args[1:]
        return lowering_table.signature(stock, *args, **kwargs)

    patch.wrap(table.ONNXRegistry, "from_torchlib", fill_table)
    patch.wrap(owner, infer, signature)
    patch.put(attribute(traced, "function_ir"), property(function_ir))
