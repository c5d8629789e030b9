"""The `arm` target: ExecuTorch's Arm backend."""

import contextvars
import importlib
from types import ModuleType
from typing import Any

from lowerkit.errors import UnreadableTensorError
from lowerkit.hooks.operator_scan import install_operator_scan as install_operator_scan
from lowerkit.hooks.seams import (
    Patch,
    SeamError,
    Stock,
    require_little_endian,
    require_parameters,
    setting,
)

# The functions that every release has, with their parameters.
_CONSTANT = ("node", "tosa_graph", "edge_program", "tosa_spec")
_FUNCTIONS = {
    "process_call_function": ("node", "tosa_graph", "node_visitors", "tosa_spec"),
    "process_inputs": ("node", "tosa_graph", "tosa_spec"),
    "process_inputs_to_parameters": _CONSTANT,
    "process_inputs_to_buffers": _CONSTANT,
    "process_inputs_to_lifted_tensor_constants": _CONSTANT,
    "process_placeholder": (*_CONSTANT[:3], "containing_graph_module", "tosa_spec"),
    "process_output": ("node", "tosa_graph", "tosa_spec"),
}

# The labels of the FuseEqualPlaceholdersPass that this thread is running.
_labels: contextvars.ContextVar[Any] = contextvars.ContextVar("labels", default=None)


def install_nodes(host: ModuleType, patch: Patch) -> None:
    from lowerkit.arm import serializer

    require_little_endian()
    if not serializer.takes_bytes():
        raise SeamError("this TosaSerializer does not store a tensor's bytes as they are given")

    def serve(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        # Not imported earlier: its own import of the host may be what brought us here.
        ours = importlib.import_module("lowerkit.arm.process_node")
        result = getattr(ours, stock.__name__)(*args, **kwargs)
        patch.tally.count_call()
        return result

    class TosaSerializer(serializer.TosaSerializer):
        def fall_back(self, reason: str) -> None:
            patch.tally.count_fallback(reason)
            super().fall_back(reason)

    for name, parameters in _FUNCTIONS.items():
        require_parameters(getattr(host, name), *parameters)
    patch.wrap_everywhere(host, _FUNCTIONS, serve)
    patch.replace(host.ts, "TosaSerializer", TosaSerializer)


def _fold(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    from lowerkit.arm.folding import EngineFolds

    with EngineFolds():
        return stock(*args, **kwargs)


def install_folding(host: ModuleType, patch: Patch) -> None:
    require_parameters(host.FuseConstantArgsPass._fuse_nodes, "self", "node")
    patch.wrap(host.FuseConstantArgsPass, "_fuse_nodes", _fold)


def install_conv_folding(host: ModuleType, patch: Patch) -> None:
    if hasattr(host.RewriteConvPass, "_rewrite_weight"):  # executorch 1.2 permutes no weight here
        patch.wrap(host.RewriteConvPass, "_rewrite_weight", _fold)


def install_merging(host: ModuleType, patch: Patch) -> None:
    from lowerkit import duplicates, torch_memory

    merge = host.FuseEqualPlaceholdersPass
    if not hasattr(merge, "_get_param_key"):
        raise SeamError("FuseEqualPlaceholdersPass hashes in line before executorch 1.4")
    require_parameters(merge._get_param_key, "self", "node", "include_data_hash")

    def call(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        with setting(_labels, duplicates.Labels()):
            return stock(*args, **kwargs)

    def key(stock: Stock, self: Any, node: Any, include_data_hash: bool) -> Any:
        labels = _labels.get()
        found = stock(self, node, include_data_hash and labels is None)
        if found is None or labels is None or not include_data_hash:
            return found
        description, tensor = found
        try:
            array = torch_memory.as_array(tensor, pin=False)
        except UnreadableTensorError:
            return stock(self, node, True)
        return (*description, labels.of(array)), tensor

    patch.wrap(merge, "call", call)
    patch.wrap(merge, "_get_param_key", key)
