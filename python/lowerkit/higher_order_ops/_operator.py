"""What both halves of `map` build on: stock's operator, and our warnings."""

import importlib
from types import FunctionType

import torch

# `import ... as` would find the function that hides this module in its package.
stock = importlib.import_module("torch._higher_order_ops.map")
# A copy of stock's `map`. The hook imports this module before it replaces that function's code.
unpatched_map = FunctionType(stock.map.__code__, stock.map.__globals__)

map_impl = stock.map_impl


class FixedRowCountWarning(torch.jit.TracerWarning, UserWarning):  # type: ignore[misc]
    """The TorchScript tracer has unrolled a `map`, so the model takes only this number of rows.

    Example:
        >>> warnings.simplefilter("error", FixedRowCountWarning)
    """


class RandomBodyWarning(UserWarning):
    """A graph holds a `map` whose body draws random numbers, and the `map` target is off.

    torch's own backward through that graph would draw other numbers, and give wrong gradients.

    Example:
        >>> warnings.simplefilter("ignore", RandomBodyWarning)  # the graph is for inference only
    """
