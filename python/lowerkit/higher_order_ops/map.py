"""`map`: a body applied to each row of some tensors, with the results stacked.

Names that are not defined here come from `torch._higher_order_ops.map`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from lowerkit import _C
from lowerkit.higher_order_ops._eager.kernel import is_symbolic, map_dense, run_rows
from lowerkit.higher_order_ops._eager.loop import HOST
from lowerkit.higher_order_ops._eager.loop import stack as _stack_pytree
from lowerkit.higher_order_ops._eager.loop import unstack as _unstack_pytree
from lowerkit.higher_order_ops._operator import FixedRowCountWarning, RandomBodyWarning, map_impl
from lowerkit.higher_order_ops._operator import stock as _stock

__all__ = [
    "FixedRowCountWarning",
    "RandomBodyWarning",
    "_stack_pytree",
    "_unstack_pytree",
    "map",
    "map_dense",
    "map_impl",
]

_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_is_jit_tracing = torch._C._is_tracing


def map(f: Callable[..., Any], xs: Any, *args: Any) -> Any:
    """Apply a function to each row of some tensors, and stack the results.

    It means `torch.stack([f(row, *args) for row in xs])`. On real tensors this is a loop, and
    nothing is compiled. In a traced graph it is one `map_impl` node.

    Args:
        f: The body. It returns a pytree of tensors, integers, which become a tensor, and None.
        xs: A tensor, or a pytree of tensors with one leading size, to slice along the first axis.
        *args: More arguments of `f`, which are passed whole.

    Raises:
        MapError: `xs` cannot be sliced, or the rows' results cannot be stacked.

    Example:
        >>> map(lambda row, w: {"y": row @ w}, torch.eye(2), torch.tensor([3.0, 4.0]))
        {'y': tensor([3., 4.])}
    """
    if is_dynamo_compiling():
        from lowerkit.higher_order_ops._traced import choice

        return choice.record(f, xs, args)
    if not (_dispatch_modes() or _function_modes() or _is_jit_tracing()):
        result = _C.map_rows(HOST, f, xs, args, False, 0)
        if result is not NotImplemented:
            return result
    if is_symbolic(xs):
        from lowerkit.higher_order_ops._traced import choice

        return choice.compile_and_record(f, xs, args)
    return run_rows(f, xs, args, False)


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(_stock, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_stock, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *dir(_stock)})
