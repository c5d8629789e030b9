"""A hook that the `onnx` and `map` targets share, since `map` and `cond` may hold each other."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.seams import Patch, Stock, require_parameters


def _add_node(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    from lowerkit.onnx._dynamo.body_versions import convert_bodies_of

    outputs = stock(*args, **kwargs)
    convert_bodies_of(output.producer() for output in outputs[:1])
    return outputs


def install_body_versions(host: ModuleType, patch: Patch) -> None:
    require_parameters(host.call_op, "op_type")
    patch.wrap(host, "call_op", _add_node)
