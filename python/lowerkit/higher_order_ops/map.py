"""`map`: a body applied to each row of some tensors, with the results stacked.

Names that are not defined here come from `torch._higher_order_ops.map`.
"""

import importlib
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from lowerkit import _C
from lowerkit.higher_order_ops._eager import loop, no_rows
from lowerkit.higher_order_ops._eager.loop import HOST
from lowerkit.higher_order_ops._eager.stacking import may_have_tangents

# `import ... as` would find the function that hides this module in its package.
_stock = importlib.import_module("torch._higher_order_ops.map")
# The target replaces the code of stock's function, after it has imported this module.
_unpatched_map = FunctionType(_stock.map.__code__, _stock.map.__globals__)

map_impl = _stock.map_impl
_unstack_pytree = loop.unstack
_stack_pytree = loop.stack

_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_is_jit_tracing = torch._C._is_tracing


class FixedRowCountWarning(torch.jit.TracerWarning, UserWarning):  # type: ignore[misc]
    """The TorchScript tracer has unrolled a `map`."""


class RandomBodyWarning(UserWarning):
    """A graph holds a random body, which torch's own backward would run with other draws."""


def is_symbolic(tree: Any) -> bool:
    """Whether a graph is being recorded, or the tensors have no values.

    Forward mode never counts: `map_impl` would drop the tangents, so the tracer must see a loop.
    """
    return not may_have_tangents() and (
        get_proxy_mode() is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or any(is_fake(leaf) for leaf in _C.map_flatten(HOST, tree)[0])
    )


def _loop(f: Callable[..., Any], xs: Any, args: tuple[Any, ...], spread: bool) -> Any:
    def body(row: Any) -> Any:
        return f(*row, *args) if spread else f(row, *args)

    count = loop.count_rows(xs)
    if _is_jit_tracing():
        warnings.warn(
            f"map is unrolled by the TorchScript tracer, so the row count is fixed at {count}. "
            "torch.onnx.export(dynamo=True) and torch.export keep it dynamic.",
            FixedRowCountWarning,
            stacklevel=3,
        )
        if count:
            return loop.stack([body(row) for row in loop.unstack(xs)])
    return (
        _C.map_rows(HOST, f, xs, args, spread, count) if count else no_rows.empty_results(body, xs)
    )


def map(f: Callable[..., Any], xs: Any, *args: Any) -> Any:
    """`torch.stack([f(row, *args) for row in xs])`, where `xs` and the results may be pytrees.

    The tensors of `xs` are sliced along their first dimension, and `args` are passed whole. The
    leaves of a result are tensors, integers, which become a tensor, and None, which stays None.

    On real tensors this is a loop, and nothing is compiled. In a traced graph it is one `map_impl`.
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
    return _loop(f, xs, args, False)


def map_dense(
    f: Callable[..., Any], xs: Sequence[Any], pos_args: Sequence[Any], mutated_arg_indices: str = ""
) -> Any:
    """The kernel of `map_impl`, whose body takes flat arguments: `f(*row, *pos_args)`.

    Rows are views, so the last argument, which newer releases of torch pass, changes nothing.
    """
    args = tuple(pos_args)
    result = NotImplemented if _is_jit_tracing() else _C.map_rows(HOST, f, xs, args, True, 0)
    return _loop(f, xs, args, True) if result is NotImplemented else result


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(_stock, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_stock, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *dir(_stock)})
