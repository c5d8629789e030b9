"""Gives `squeeze` the size that it would have had in stock, or else keeps the traced rank.

Of an unknown size stock makes an If, which shape inference gives the rank of its first branch. If
that is not the traced rank, torch may write out of bounds at a later Slice.
"""

from types import ModuleType
from typing import Any

from lowerkit._frames import as_if_direct
from lowerkit._hooks.contract import Patch, Stock, require_parameters
from lowerkit._hooks.torchscript import exporter_module, wrap_symbolic
from lowerkit.onnx._opset13 import control_flow, lost_sizes

# The opset of the function that later ones inherit.
_SINCE = 11


def install(_: ModuleType, patch: Patch) -> None:
    helpers = exporter_module("symbolic_helper")
    require_parameters(exporter_module("symbolic_opset11").squeeze, "g", "self", "dim")

    def squeeze(stock: Stock, g: Any, x: Any, dim: Any = None) -> Any:
        sizes, node = lost_sizes.current.get(), g.original_node
        axis = None if dim is None else helpers._maybe_get_const(dim, "i")
        if sizes is not None and isinstance(axis, int) and sizes.is_lost(node.inputsAt(0), x, axis):
            patch.count_step()
            sizes.restore(node, [x], is_needed=False)
            is_lost = helpers._get_tensor_dim_size(x, axis) is None
            if is_lost and node.output().type().dim() == x.type().dim():
                return control_flow.keep_unless_one(g, x, axis)
        return as_if_direct(stock)(g, x, dim)

    wrap_symbolic(patch, "aten::squeeze", _SINCE, squeeze)
