"""Finds equal weights from a few samples, where stock hashes every one in full."""

import collections
import contextvars
from collections.abc import Container
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import (
    Patch,
    Stock,
    require_mentions,
    require_parameters,
    setting,
)
from lowerkit._weights import duplicates, torch_memory
from lowerkit.errors import UnreadableTensorError

# The labels of the FuseEqualPlaceholdersPass that this thread is running.
_labels: contextvars.ContextVar[Any] = contextvars.ContextVar("labels", default=None)
# Before executorch 1.4: the weights that have no twin, and that the pass need not hash.
_unique: contextvars.ContextVar[Container[Any]] = contextvars.ContextVar("unique", default=())


def _hide_unique_weights(host: ModuleType, patch: Patch) -> None:
    """For executorch before 1.4: shows the pass only the weights that have a twin.

    That pass hashes each weight that it is shown.
    """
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
        patch.count_step()
        with setting(_unique, unique):
            return stock(self, graph_module)

    def shown(stock: Stock, program: Any, node: Any) -> Any:
        return None if node in _unique.get() else stock(program, node)

    patch.wrap(merge, "call", call)
    patch.wrap(host, "get_param_tensor", shown)


def _label_weights(host: ModuleType, patch: Patch) -> None:
    """From executorch 1.4: gives the pass our cheap labels in place of its hashes."""
    merge = host.FuseEqualPlaceholdersPass
    require_parameters(merge._get_param_key, "self", "node", "include_data_hash")

    def call(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        patch.count_step()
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


def install(host: ModuleType, patch: Patch) -> None:
    has_keys = hasattr(host.FuseEqualPlaceholdersPass, "_get_param_key")  # from executorch 1.4
    (_label_weights if has_keys else _hide_unique_weights)(host, patch)
