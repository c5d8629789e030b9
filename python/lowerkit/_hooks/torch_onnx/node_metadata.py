"""Describes a call once for all the ONNX nodes that it becomes."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._hooks.onnx_ir import wrap_in_export


class _Latest:
    """The call that was described last. It also stands for the ONNX node that stock describes."""

    def __init__(self) -> None:
        self.call: Any = None
        self.metadata_props: dict[str, str] = {}


def install(host: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        host, ["_set_node_metadata", "_get_node_namespace"], {"655529d3ef": "torch 2.13 to 2.16"}
    )

    def describe(stock: Stock, fx_node: Any, ir_node: Any) -> None:
        latest = this_thread.scope[_Latest]  # type: ignore[index]
        if latest.call is fx_node:
            patch.count_step()
        elif fx_node.meta.get("nn_module_stack") is None:  # stock warns for each node
            stock(fx_node, ir_node)
            return
        else:
            stock(fx_node, latest)
            latest.call = fx_node
        ir_node.metadata_props.update(latest.metadata_props)

    wrap_in_export(patch, host, "_set_node_metadata", describe)
