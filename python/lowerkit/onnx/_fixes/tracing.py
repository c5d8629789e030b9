"""Mends the steps before lowering, in which torch freezes a dynamic size or loses an output."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

_aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_Count = Callable[[str], None]
_Test = Callable[..., bool]


def _is_dynamic(sizes: Any) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _has_dynamic_input(x: Any, *_: Any, **__: Any) -> bool:
    return _is_dynamic(x.shape)


def _has_dynamic_length(x: Any, *rest: Any) -> bool:
    return _is_dynamic([x.shape[1 if rest[-1] else 0]])


def _has_dynamic_windows(x: Any, sizes: Any) -> bool:
    is_global = all(type(size) is int and size == 1 for size in sizes)
    return not is_global and _is_dynamic([*x.shape[-len(sizes) :], *sizes])


def _is_beyond_onnx_loss(x: Any, target: Any, *rest: Any, label_smoothing: float = 0) -> bool:
    return x.dim() == 1 or target.is_floating_point() or bool(label_smoothing or any(rest[3:]))


def _sums_an_ellipsis(equation: str, *_: Any, **__: Any) -> bool:
    operands, arrow, result = equation.partition("->")
    return bool(arrow) and "..." in operands and "..." not in result


def _needs_a_sequence_of_bfloat16(tensors: Any) -> bool:
    return any(x.dtype is torch.bfloat16 for x in tensors)


# Calls that torch's decomposition gets wrong. They are kept whole, and a fix lowers them.
_KEPT: dict[Any, _Test] = {
    _aten._adaptive_avg_pool2d.default: _has_dynamic_windows,
    _aten.adaptive_max_pool2d.default: _has_dynamic_windows,
    _aten.adaptive_max_pool3d.default: _has_dynamic_windows,
    _aten.bucketize.Tensor: lambda x, limits, **_: not x.dim() or _is_dynamic(limits.shape),
    _aten.diagonal_scatter.default: lambda *_, **__: True,
    _aten.geometric.default: lambda x, *_, **__: not x.is_floating_point(),
    _aten.take.default: lambda _, index: not index.dim(),
    _aten.rnn_tanh.input: _has_dynamic_length,
    _aten.rnn_relu.input: _has_dynamic_length,
}
# Calls that stock's lowering gets wrong, and torch's decomposition gets right, with the fix's name.
_DECOMPOSED: dict[Any, tuple[_Test, str]] = {
    _aten.cross_entropy_loss.default: (_is_beyond_onnx_loss, "cross_entropy"),
    **dict.fromkeys(
        [_aten.atleast_1d.Sequence, _aten.atleast_2d.Sequence, _aten.atleast_3d.Sequence],
        (_needs_a_sequence_of_bfloat16, "operator_types"),
    ),
    _aten.einsum.default: (_sums_an_ellipsis, "einsum"),
}


def mend_table(table: dict[Any, Any], registry: Any, count: _Count) -> None:
    """A decomposition that returns NotImplemented leaves its call whole."""

    def count_once(fix: str) -> None:
        if torch.fx.experimental.proxy_tensor.get_proxy_mode() is not None:  # the second pass
            count(fix)

    def unless(test: _Test, decompose: Any, /, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented if test(*args, **kwargs) else decompose(*args, **kwargs)

    def only_if(test: _Test, fix: str, decompose: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not test(*args, **kwargs):
            return NotImplemented
        count_once(fix)
        return decompose(*args, **kwargs)

    def from_whole_ends(decompose: Any, start: Any, end: Any, /, *args: Any, **kwargs: Any) -> Any:
        """torch truncates the ends of a `linspace` of integers first."""
        dtype = kwargs.get("dtype")
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            start, end = (
                x.trunc() if torch.is_tensor(x) else torch.sym_int(x) for x in (start, end)
            )
            count_once("integer_argument")
        return decompose(start, end, *args, **kwargs)

    for name in "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor":
        if (op := getattr(_aten.linspace, name)) in table:
            table[op] = functools.partial(from_whole_ends, table[op])
    for op, test in _KEPT.items():
        if op in table:
            table[op] = functools.partial(unless, test, table[op])
    for op, (test, fix) in _DECOMPOSED.items():
        if op not in table and not any(meta.is_custom for meta in registry.get_decomps(op)):
            decompose = torch._export.utils._get_decomp_for_cia(op)
            table[op] = functools.partial(only_if, test, fix, decompose)


def _recurrent_results(x: Any, states: Any, *rest: Any) -> tuple[Any, ...]:
    """Tensors of the right shapes. The last two arguments are `bidirectional` and `batch_first`."""
    states = states if isinstance(states, list | tuple) else [states]
    steps = x.new_empty((*x.shape[:2], states[0].shape[2] * (2 if rest[-2] else 1)))
    return steps, *(state.new_empty(state.shape) for state in states)


def _like_input(x: Any, *_: Any) -> Any:
    return torch.empty_like(x)


def _take_along_dim(x: Any, indices: Any, dim: int | None = None) -> Any:
    if dim is None:
        return x.reshape(-1).gather(0, indices.reshape(-1))
    dim %= x.dim()
    others = torch.broadcast_shapes(
        *((*t.shape[:dim], 1, *t.shape[dim + 1 :]) for t in (x, indices))
    )
    x, indices = (t.expand(*others[:dim], t.shape[dim], *others[dim + 1 :]) for t in (x, indices))
    return x.gather(dim, indices)


def _kron(left: Any, right: Any) -> Any:
    rank = max(left.dim(), right.dim())
    firsts, seconds = ([1] * (rank - x.dim()) + list(x.shape) for x in (left, right))
    product = left.reshape([n for size in firsts for n in (size, 1)]) * right.reshape(
        [n for size in seconds for n in (1, size)]
    )
    return product.reshape([first * second for first, second in zip(firsts, seconds, strict=True)])


def _has_dynamic_operand(first: Any, second: Any, *_: Any, **__: Any) -> bool:
    return _is_dynamic([*first.shape, *second.shape])


# Kernels of torch's that fail on a dynamic size or freeze it, each with one that does not. An
# operator that is kept whole needs only its results' shapes.
_KERNELS: dict[Any, tuple[_Test, Callable[..., Any]]] = {
    **dict.fromkeys(
        [_aten.lstm.input, _aten.gru.input, _aten.rnn_tanh.input, _aten.rnn_relu.input],
        (_has_dynamic_length, _recurrent_results),
    ),
    **dict.fromkeys(
        [
            _aten.fake_quantize_per_tensor_affine.default,
            _aten.fake_quantize_per_tensor_affine.tensor_qparams,
            _aten.fake_quantize_per_channel_affine.default,
        ],
        (_has_dynamic_input, _like_input),
    ),
    _aten.take_along_dim.default: (_has_dynamic_operand, _take_along_dim),
    _aten.kron.default: (_has_dynamic_operand, _kron),
}
# The operators whose kernel this thread's export has replaced for some call.
_served: contextvars.ContextVar[set[Any] | None] = contextvars.ContextVar("served", default=None)


def _kernel(op: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    test, ours = _KERNELS[op]
    if (served := _served.get()) is None or not test(*args, **kwargs):
        return stock(*args, **kwargs)
    served.add(op)
    return ours(*args, **kwargs)


def forget_chosen_kernels() -> None:
    """torch swaps the kernels of recurrent layers without clearing its cache of them."""
    for op in _KERNELS:
        op._dispatch_cache.clear()


@contextlib.contextmanager
def dynamic_kernels(count: _Count) -> Iterator[None]:
    """Exports take turns here, and other threads get stock's kernels through ours."""
    decompositions = torch._decomp.decomposition_table  # which fake tensors ask first
    places = [(op, op.py_kernels, _COMPOSITE) for op in _KERNELS]
    places += [(op, decompositions, op) for op in _KERNELS if op in decompositions]
    earlier = [table.get(key) for _, table, key in places]
    token = _served.set(served := set[Any]())
    try:
        for (op, table, key), kernel in zip(places, earlier, strict=True):
            stock = kernel or functools.partial(op._op_dk, _COMPOSITE)
            table[key] = functools.partial(_kernel, op, stock)
        forget_chosen_kernels()
        yield
    finally:
        _served.reset(token)
        for (_, table, key), kernel in zip(places, earlier, strict=True):
            table[key] = kernel
            if kernel is None:
                del table[key]
        forget_chosen_kernels()
    for _ in served:
        count("dynamic_size")


def rename_cast_outputs(program: Any) -> int:
    """Type promotion casts some outputs back, but the signature names the node before the cast.

    The two nodes swap names. Returns how many outputs needed that.
    """
    graph, count = program.graph_module.graph, 0
    outputs = graph.find_nodes(op="output")[0].args[0]
    for spec, node in zip(program.graph_signature.output_specs, outputs, strict=False):
        is_cast = getattr(node, "target", None) is torch.ops.prims.convert_element_type.default
        if is_cast and node.args[0].name == spec.arg.name:
            node.name, node.args[0].name = node.args[0].name, node.name
            count += 1
    if count:
        program.graph_module.recompile()
    return count


def declare_frozen_sizes(program: Any, model: Any) -> int:
    """Makes an input's axis static if tracing has fixed its size, as `Dim.AUTO` allows it to.

    Stock leaves it dynamic, so the model would take sizes that it is wrong for. Returns how many.
    """
    frozen = {}
    for node in program.graph.find_nodes(op="placeholder"):
        for size in getattr(node.meta.get("val"), "shape", ()):
            if isinstance(size, torch.SymInt) and size.node.expr.is_symbol:
                limits = size.node.shape_env.var_to_range[size.node.expr]
                if limits.lower == limits.upper:
                    frozen[str(size.node)] = int(limits.lower)
    for value in model.graph.inputs if frozen else ():
        if value.shape is not None:
            value.shape = type(value.shape)([frozen.get(str(size), size) for size in value.shape])
    return len(frozen)
