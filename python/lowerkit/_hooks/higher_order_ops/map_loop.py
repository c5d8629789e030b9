"""Runs `map` as a loop in C, with right gradients, wherever it is called from."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch._C import DispatchKey
from torch._C._functorch import TransformType
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from lowerkit._hooks.contract import (
    Patch,
    UnknownHostError,
    attribute,
    entry,
    require_fingerprint,
    require_parameters,
)

# Stock has no rule for these transforms, so without ours an exported program fails under them.
_TRANSFORMS = (TransformType.Vmap, TransformType.Grad, TransformType.Jvp)
# From torch 2.14 on, this keyword says which rows the body writes to. A loop need not know.
_WRITES = "mutated_arg_indices"
_FINGERPRINTS = {"0b4bf644f8": "torch 2.9 to 2.13", "c3bf6365ff": "torch 2.14 to 2.16"}

# `_redirect` runs with stock's globals, where the patch puts these.
_lowerkit_count: Callable[[], None]
_lowerkit_map: Callable[..., Any]


def _redirect(f: Any, xs: Any, *args: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        _lowerkit_count()  # noqa: F821
    return _lowerkit_map(f, xs, *args)  # noqa: F821


@contextlib.contextmanager
def _earlier_sizes_set_aside(xs: Any) -> Iterator[None]:
    """Hides the data-dependent sizes that were made before this call, while stock traces the body.

    Stock would blame the body for them. The ONNX exporter leaves such sizes unclaimed whenever it
    runs a graph to promote its types.
    """
    shapes = getattr(getattr(xs[0], "fake_mode", None), "shape_env", None)
    pending = getattr(shapes, "pending_fresh_unbacked_symbols", [])
    earlier = pending.copy()
    pending.clear()
    try:
        yield
    finally:
        pending[:0] = earlier


def _is_traced_for_a_backward(inputs: list[Any]) -> bool:
    is_tracked = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
    return is_tracked and get_proxy_mode() is not None


def install(_: ModuleType, patch: Patch) -> None:
    """Waits for all of torch, since stock's module is imported long before torch is usable."""
    host = importlib.import_module("torch._higher_order_ops.map")
    operator = host.map_impl
    require_parameters(host.map, "f", "xs", "args")
    require_parameters(host.map_dense, "f", "xs", "pos_args")
    if unknown := set(list(inspect.signature(host.map_dense).parameters)[3:]) - {_WRITES}:
        raise UnknownHostError(f"map_dense also takes {', '.join(sorted(unknown))}")
    if host.map.__closure__ is not None or host.map.__globals__.get("torch") is not torch:
        raise UnknownHostError("another library has replaced map")
    if operator.py_kernels.get(DispatchKey.CompositeExplicitAutograd) is not host.map_dense:
        raise UnknownHostError("map_dense is not the kernel of map_impl")
    stock_autograd = operator.py_kernels[DispatchKey.Autograd]
    require_fingerprint(host, ["map", "map_dense"], _FINGERPRINTS)
    # Not `import`: one of these may be what is importing torch, and is then not complete yet.
    ours = importlib.import_module("lowerkit.higher_order_ops.map")
    integer_outputs = importlib.import_module("lowerkit.higher_order_ops._traced.integer_outputs")
    random_draws = importlib.import_module("lowerkit.higher_order_ops._traced.random_draws")

    def dense(f: Any, xs: Any, pos_args: Any, **_: Any) -> Any:
        patch.count_call()
        return ours.map_dense(f, xs, pos_args)

    def autograd(f: Any, xs: Any, pos_args: Any, **writes: Any) -> Any:
        if not ours.is_symbolic((xs, pos_args)):
            return dense(f, xs, pos_args)
        if _is_traced_for_a_backward([*xs, *pos_args]) and not any(writes.values()):
            if integer_outputs.integral_outputs(f):
                return integer_outputs.map_through_bits(f, xs, pos_args)
            if random_draws.would_draw_again(f, xs, pos_args):
                return random_draws.map_with_fixed_draws(f, xs, pos_args)
        # A graph needs a backward that is one operator too.
        with _earlier_sizes_set_aside(xs):
            return stock_autograd(f, xs, pos_args, **writes)

    def transformed(transform: Any, f: Any, xs: Any, pos_args: Any, **_: Any) -> Any:
        if ours.is_symbolic((xs, pos_args)):
            raise NotImplementedError(f"map cannot be traced under {transform.key()}")
        return dense(f, xs, pos_args)

    for key, kernel in (
        (DispatchKey.CompositeExplicitAutograd, dense),
        (DispatchKey.Autograd, autograd),
    ):
        patch.put(entry(operator.py_kernels, key, operator._dispatch_cache.clear), kernel)
    for transform in _TRANSFORMS:
        if transform not in operator.functorch_table:
            patch.put(entry(operator.functorch_table, transform), transformed)
    patch.put(attribute(host, "_lowerkit_count"), patch.count_call)
    patch.put(attribute(host, "_lowerkit_map"), ours.map)
    # Users import `map` by name, often before they patch. New code reaches all those references.
    patch.put(attribute(host.map, "__code__"), _redirect.__code__)
