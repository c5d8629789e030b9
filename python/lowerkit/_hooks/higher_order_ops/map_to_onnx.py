"""Lowers `map` to an ONNX Loop in the default exporter."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from lowerkit._hooks.contract import Patch, require_mentions, require_parameters


def install(host: ModuleType, patch: Patch) -> None:
    require_parameters(host.ONNXRegistry.get_decomps, "self", "target")
    require_parameters(host.OnnxDecompMeta, "onnx_function", "fx_target", "signature")
    require_mentions(host.ONNXRegistry.is_registered, ["get_decomps"])

    def lowerings(stock: Callable[..., Any], registry: Any, target: Any) -> Any:
        found = stock(registry, target)
        if found or target is not torch.ops.higher_order.map_impl:
            return found
        from lowerkit.onnx import map_loop  # it imports the rest of the exporter

        patch.count_call()
        return map_loop.registry_entries()

    patch.wrap(host.ONNXRegistry, "get_decomps", lowerings)
