"""Converts a model's opset with one search for each operator's adapters, not for each node's."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint
from lowerkit._hooks.onnx_ir import require_known_objects, wrap_in_export

_REPLACED = ["visit_graph_or_function", "visit_node", "process_node"]


def install(host: ModuleType, patch: Patch) -> None:
    require_known_objects()
    names = [f"_VersionConverter.{name}" for name in _REPLACED]
    require_fingerprint(host, names, {"94f6567baa": "onnxscript 0.7.2"})
    from lowerkit.onnx._dynamo import ir_passes

    def convert(stock: Stock, converter: Any, graph: Any) -> None:
        patch.count_step()
        stock(converter, ir_passes.to_convert(graph, converter, host.registry))

    wrap_in_export(patch, host._VersionConverter, "visit_graph_or_function", convert)
