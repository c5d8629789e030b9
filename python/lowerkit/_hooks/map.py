"""The `map` target: stock's `map`, the kernels of `map_impl`, and its lowering to ONNX."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch._C import DispatchKey
from torch._C._functorch import TransformType
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from lowerkit._hooks.body_versions import install_body_versions as install_body_versions
from lowerkit._hooks.seams import Patch, SeamError, require_mentions, require_parameters

# Stock has no rule for these, so an exported program cannot run under them.
_TRANSFORMS = (TransformType.Vmap, TransformType.Grad, TransformType.Jvp)
# From torch 2.14 on, this keyword says which rows the body writes to. A loop need not know.
_WRITES = "mutated_arg_indices"

# `_redirect` runs with stock's globals, where the patch puts these.
_lowerkit_count: Callable[[], None]
_lowerkit_map: Callable[..., Any]


def _redirect(f: Any, xs: Any, *args: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        _lowerkit_count()  # noqa: F821
    return _lowerkit_map(f, xs, *args)  # noqa: F821


def _set_entries(
    patch: Patch, table: dict[Any, Any], ours: dict[Any, Any], changed: Callable[[], object]
) -> None:
    stock = {key: table[key] for key in ours.keys() & table.keys()}

    def apply() -> None:
        table.update(ours)
        changed()

    def undo() -> None:
        for key in [key for key, value in ours.items() if table.get(key) is value]:
            if key in stock:
                table[key] = stock[key]
            else:
                del table[key]
        changed()

    patch.change(apply, undo)


@contextlib.contextmanager
def _earlier_sizes_set_aside(xs: Any) -> Iterator[None]:
    """Stock traces the body, and blames it for data-dependent sizes that were made before it.

    The ONNX exporter leaves those unclaimed whenever it runs a graph to promote its types.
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


def install_loop(_: ModuleType, patch: Patch) -> None:
    """The host is all of torch, since stock's module is imported long before torch is usable."""
    host = importlib.import_module("torch._higher_order_ops.map")
    operator = host.map_impl
    require_parameters(host.map, "f", "xs", "args")
    require_parameters(host.map_dense, "f", "xs", "pos_args")
    if unknown := set(list(inspect.signature(host.map_dense).parameters)[3:]) - {_WRITES}:
        raise SeamError(f"map_dense also takes {', '.join(sorted(unknown))}")
    if host.map.__closure__ is not None or host.map.__globals__.get("torch") is not torch:
        raise SeamError("another library has replaced map")
    if operator.py_kernels.get(DispatchKey.CompositeExplicitAutograd) is not host.map_dense:
        raise SeamError("map_dense is not the kernel of map_impl")
    stock_autograd = operator.py_kernels[DispatchKey.Autograd]
    ours = importlib.import_module("lowerkit.higher_order_ops.map")
    bits = importlib.import_module("lowerkit.higher_order_ops._traced.integer_outputs")
    draws = importlib.import_module("lowerkit.higher_order_ops._traced.random_draws")

    def dense(f: Any, xs: Any, pos_args: Any, **_: Any) -> Any:
        patch.tally.count_call()
        return ours.map_dense(f, xs, pos_args)

    def autograd(f: Any, xs: Any, pos_args: Any, **writes: Any) -> Any:
        if not ours.is_symbolic((xs, pos_args)):
            return dense(f, xs, pos_args)
        if _is_traced_for_a_backward([*xs, *pos_args]) and not any(writes.values()):
            if bits.integral_outputs(f):
                return bits.map_through_bits(f, xs, pos_args)
            if draws.would_draw_again(f, xs, pos_args):
                return draws.map_with_fixed_draws(f, xs, pos_args)
        # A graph needs a backward that is one operator too.
        with _earlier_sizes_set_aside(xs):
            return stock_autograd(f, xs, pos_args, **writes)

    def transformed(transform: Any, f: Any, xs: Any, pos_args: Any, **_: Any) -> Any:
        if ours.is_symbolic((xs, pos_args)):
            raise NotImplementedError(f"map cannot be traced under {transform.key()}")
        return dense(f, xs, pos_args)

    kernels = {DispatchKey.CompositeExplicitAutograd: dense, DispatchKey.Autograd: autograd}
    rules = {key: transformed for key in _TRANSFORMS if key not in operator.functorch_table}
    names = {"_lowerkit_count": patch.tally.count_call, "_lowerkit_map": ours.map}
    _set_entries(patch, operator.py_kernels, kernels, operator._dispatch_cache.clear)
    _set_entries(patch, operator.functorch_table, rules, lambda: None)
    _set_entries(patch, host.map.__globals__, names, lambda: None)
    # Users import `map` by name, often before they patch. New code reaches all those references.
    set_code = functools.partial(setattr, host.map, "__code__")
    stock_code = host.map.__code__
    patch.change(lambda: set_code(_redirect.__code__), lambda: set_code(stock_code))


def install_onnx(host: ModuleType, patch: Patch) -> None:
    require_parameters(host.ONNXRegistry.get_decomps, "self", "target")
    require_parameters(host.OnnxDecompMeta, "onnx_function", "fx_target", "signature")
    require_mentions(host.ONNXRegistry.is_registered, ["get_decomps"])

    def lowerings(stock: Callable[..., Any], registry: Any, target: Any) -> Any:
        found = stock(registry, target)
        if found or target is not torch.ops.higher_order.map_impl:
            return found
        from lowerkit.onnx import map_loop  # it imports the rest of the exporter

        patch.tally.count_call()
        return map_loop.registry_entries()

    patch.wrap(host.ONNXRegistry, "get_decomps", lowerings)
