"""Hooks on onnx-ir, which holds the default exporter's model, and what they share."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from lowerkit._hooks.contract import (
    Patch,
    Stock,
    UnknownHostError,
    require_fingerprint,
    require_little_endian,
    this_thread,
)

# The code that lowerkit.onnx._dynamo and csrc/python/ir bypass when they use the objects' slots.
_INTERNALS = """
    Attr.__init__ Node.__init__ Node._create_outputs Node.replace_input_with Shape.__init__
    TensorBase.__init__ Tensor.__init__ _TensorTypeBase.__init__ Value.__init__ Value._add_usage
    Value._remove_usage Value.replace_all_uses_with Graph.remove Graph.insert_after
    Graph.register_initializer Graph._set_node_graph_to_self_and_assign_names
    _check_node_safe_to_remove _graph_containers.Attributes.__init__
    _graph_containers.GraphInitializers.__setitem__ _graph_containers.GraphInitializers._set_graph
    _metadata.MetadataStore.__init__ _name_authority.NameAuthority.register_or_name_node
    _name_authority.NameAuthority.register_or_name_value
"""


@functools.cache
def require_known_objects() -> None:
    """For a hook that reads or fills the slots of onnx-ir's objects."""
    from onnx_ir import _core

    require_little_endian()
    require_fingerprint(_core, _INTERNALS.split(), {"604e5018cc": "onnx-ir 1.2"})
    if not hasattr(_core.Node, "device_configurations"):
        raise UnknownHostError("a node has no device_configurations")


def _is_watched() -> bool:
    """Whether someone wants to see each step: in debug mode, in a journal or in a debug log."""
    journaling = sys.modules.get("onnx_ir.journaling")
    if sys.modules["onnx_ir"].DEBUG or (journaling and journaling.get_current_journal()):
        return True
    return any(
        name.startswith(("onnx_ir", "onnxscript", "torch.onnx._internal"))
        and isinstance(logger, logging.Logger)
        and logger.isEnabledFor(logging.DEBUG)
        for name, logger in list(logging.Logger.manager.loggerDict.items())
    )


def wrap_in_export(patch: Patch, owner: Any, name: str, serve: Callable[..., Any]) -> None:
    """Calls of `owner.name(...)` become `serve(stock, ...)` in an export that nobody watches."""

    def build(stock: Stock) -> Stock:
        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            scope = this_thread.scope
            if scope is None or scope[_is_watched] or not patch.is_applied:
                return stock(*args, **kwargs)
            return serve(stock, *args, **kwargs)

        return wrapper

    patch.layer(owner, name, build)


def count_fix_at(patch: Patch, node: Any, fix: str) -> None:
    """Counts it once for a node, which the optimizer meets again in each round."""
    key = f"lowerkit.{fix}"
    if key not in node.meta:  # which is never saved
        node.meta[key] = True
        patch.count_fix(fix)
