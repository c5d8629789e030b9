"""Runs a body on real rows, for `map` itself and as the kernel of `map_impl`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from lowerkit import _C
from lowerkit.higher_order_ops._eager import loop, no_rows
from lowerkit.higher_order_ops._eager.loop import HOST
from lowerkit.higher_order_ops._eager.stacking import may_have_tangents
from lowerkit.higher_order_ops._operator import FixedRowCountWarning

_is_jit_tracing = torch._C._is_tracing


def is_symbolic(tree: Any) -> bool:
    """Whether a graph is being recorded, or the tensors have no values.

    Forward mode never counts: `map_impl` would drop the tangents, so the tracer must see a loop.
    """
    return not may_have_tangents() and (
        get_proxy_mode() is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or any(is_fake(leaf) for leaf in _C.map_flatten(HOST, tree)[0])
    )


def run_rows(f: Callable[..., Any], xs: Any, args: tuple[Any, ...], spread: bool) -> Any:
    """Runs `map` where C hands it back: no rows, subclasses, modes, a tracer, bad input."""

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


def map_dense(
    f: Callable[..., Any], xs: Sequence[Any], pos_args: Sequence[Any], mutated_arg_indices: str = ""
) -> Any:
    """Run `map_impl` on real tensors. Unlike `map`, it gives the body flat arguments.

    Args:
        f: The body, which is called as `f(*row, *pos_args)`.
        xs: The tensors to slice along their first axis.
        pos_args: More arguments of `f`, which are passed whole.
        mutated_arg_indices: Ignored. From torch 2.14, it says which rows the body writes to.
            Rows are views, so those writes reach `xs` anyway.

    Example:
        >>> map_dense(lambda a, b, w: [a + b * w], [torch.ones(2), torch.arange(2.0)], [10])
        [tensor([ 1., 11.])]
    """
    args = tuple(pos_args)
    result = NotImplemented if _is_jit_tracing() else _C.map_rows(HOST, f, xs, args, True, 0)
    return run_rows(f, xs, args, True) if result is NotImplemented else result
