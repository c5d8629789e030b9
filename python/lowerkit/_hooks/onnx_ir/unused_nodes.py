"""Removes unused nodes with one look at each operator's schema, not one for each node."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint
from lowerkit._hooks.onnx_ir import require_known_objects, wrap_in_export

_REPLACED = """
    _remove_unused_nodes_in_graph_like _remove_trailing_empty_inputs _remove_unused_optional_outputs
"""


def install(host: ModuleType, patch: Patch) -> None:
    require_known_objects()
    require_fingerprint(host, _REPLACED.split(), {"439a6f6d13": "onnx-ir 1.2"})
    from lowerkit.onnx._dynamo import ir_passes

    def remove(stock: Stock, graph: Any, version: Any = None, *, is_subgraph: bool = False) -> int:
        patch.count_step()
        return ir_passes.remove_unused_nodes(
            graph,
            version if is_subgraph else graph.opset_imports.get("", version),
            lambda others: stock(others, version, is_subgraph=is_subgraph),
        )

    wrap_in_export(patch, host, "_remove_unused_nodes_in_graph_like", remove)
