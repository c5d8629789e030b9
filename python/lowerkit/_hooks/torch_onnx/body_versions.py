"""Gets the bodies of `cond`, `scan` and `while_loop` converted to the model's opset."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_parameters


def install(host: ModuleType, patch: Patch) -> None:
    require_parameters(host.call_op, "op_type")

    def add_node(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        from lowerkit.onnx._dynamo.body_versions import convert_bodies_of

        outputs = stock(*args, **kwargs)
        convert_bodies_of(output.producer() for output in outputs[:1])
        patch.count_step()
        return outputs

    patch.wrap(host, "call_op", add_node)
