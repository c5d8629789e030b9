"""The `arm` target: ExecuTorch's Arm backend."""

import collections
import contextvars
import importlib
import importlib.util
from collections.abc import Container
from types import ModuleType
from typing import Any

from lowerkit._hooks.operator_scan import install_operator_scan as install_operator_scan
from lowerkit._hooks.seams import (
    Patch,
    SeamError,
    Stock,
    require_little_endian,
    require_mentions,
    require_no_other_functions,
    require_parameters,
    setting,
)
from lowerkit.errors import UnreadableTensorError

_CONSTANT = ("node", "tosa_graph", "edge_program", "tosa_spec")
# The functions that we stand in for, with the parameters that each has at most.
_FUNCTIONS = {
    "process_call_function": ("node", "tosa_graph", "node_visitors", "tosa_spec"),
    "process_inputs": ("node", "tosa_graph", "tosa_spec"),
    "process_inputs_to_parameters": _CONSTANT,
    "process_inputs_to_buffers": _CONSTANT,
    "process_inputs_to_mutable_buffers": _CONSTANT,
    "process_inputs_to_lifted_tensor_constants": _CONSTANT,
    "process_placeholder": (*_CONSTANT[:3], "containing_graph_module", "tosa_spec"),
    "process_output": ("node", "tosa_graph", "tosa_spec", "edge_program"),
}
# Their helpers in any tested release. Ours do the work of each.
_HELPERS = (
    "_add_const",
    "_buffer_mutation_targets",
    "_get_const_shape",
    "_is_packed_fp4_const",
    "_is_submodule_input",
    "_prepare_const_values_for_tosa_dtype",
    "_tensor_to_numpy",
    "_tensor_to_numpy_with_dim_order",
    "_variable_tensor_name",
    "is_mutable_buffer",
)
_POOL = "executorch.backends.arm.tosa.constant_pool"

# The labels of the FuseEqualPlaceholdersPass that this thread is running.
_labels: contextvars.ContextVar[Any] = contextvars.ContextVar("labels", default=None)
# Before executorch 1.4, the nodes which that pass need not hash, since none is equal to them.
_unique: contextvars.ContextVar[Container[Any]] = contextvars.ContextVar("unique", default=())


def _checked_functions(host: ModuleType) -> list[str]:
    require_no_other_functions(host, [*_FUNCTIONS, *_HELPERS])
    expected = dict(_FUNCTIONS)
    if not hasattr(host, "process_inputs_to_mutable_buffers"):  # before executorch 1.6
        del expected["process_inputs_to_mutable_buffers"]
        expected["process_output"] = expected["process_output"][:-1]
    for name, parameters in expected.items():
        require_parameters(getattr(host, name), *parameters, exactly=True)
    return list(expected)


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

    patch.wrap_everywhere(host, _checked_functions(host), serve)
    patch.replace(host.ts, "TosaSerializer", TosaSerializer)
    # From executorch 1.6 the backend uses a subclass. Imported now, it has stock's class as a base.
    if importlib.util.find_spec(_POOL):
        pool = importlib.import_module(_POOL).TosaSerializerWithConstantPool
        patch.replace_everywhere([pool], [type(pool.__name__, (pool, TosaSerializer), {})])


def _fold(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    from lowerkit.arm._folding import EngineFolds

    with EngineFolds():
        return stock(*args, **kwargs)


def install_folding(host: ModuleType, patch: Patch) -> None:
    require_parameters(host.FuseConstantArgsPass._fuse_nodes, "self", "node")
    patch.wrap(host.FuseConstantArgsPass, "_fuse_nodes", _fold)


def install_conv_folding(host: ModuleType, patch: Patch) -> None:
    if hasattr(host.RewriteConvPass, "_rewrite_weight"):  # executorch 1.2 permutes no weight here
        patch.wrap(host.RewriteConvPass, "_rewrite_weight", _fold)


def _hide_unique_weights(host: ModuleType, patch: Patch) -> None:
    """The pass hashes each weight that it is shown, so it is shown only those that have a twin."""
    from lowerkit._weights import duplicates, torch_memory

    merge, tensor_of = host.FuseEqualPlaceholdersPass, host.get_param_tensor
    require_parameters(merge.call, "self", "graph_module")
    require_mentions(merge.call, ["is_param_node", "get_param_tensor", "sha1"])

    def unique_nodes(program: Any, graph: Any) -> set[Any]:
        labels, groups = duplicates.Labels(), collections.defaultdict(list)
        for node in graph.nodes:
            tensor = tensor_of(program, node) if host.is_param_node(program, node) else None
            if tensor is not None:
                groups[labels.of(torch_memory.as_array(tensor, pin=False))].append(node)
        return {nodes[0] for nodes in groups.values() if len(nodes) == 1}

    def call(stock: Stock, self: Any, graph_module: Any) -> Any:
        try:
            unique = unique_nodes(self.exported_program, graph_module.graph)
        except UnreadableTensorError:
            unique = set()
        with setting(_unique, unique):
            return stock(self, graph_module)

    def shown(stock: Stock, program: Any, node: Any) -> Any:
        return None if node in _unique.get() else stock(program, node)

    patch.wrap(merge, "call", call)
    patch.wrap(host, "get_param_tensor", shown)


def _label_weights(host: ModuleType, patch: Patch) -> None:
    from lowerkit._weights import duplicates, torch_memory

    merge = host.FuseEqualPlaceholdersPass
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


def install_merging(host: ModuleType, patch: Patch) -> None:
    has_keys = hasattr(host.FuseEqualPlaceholdersPass, "_get_param_key")  # from executorch 1.4
    (_label_weights if has_keys else _hide_unique_weights)(host, patch)
