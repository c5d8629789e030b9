"""`map` in a graph. Dynamo reads these functions, and makes the body a subgraph of `map_impl`.

That operator takes only tensors, none of which may share memory, and needs a row to look at.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._higher_order_ops.utils import _maybe_compile_and_run_fn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils import _pytree as pytree

from lowerkit.errors import MapError
from lowerkit.higher_order_ops._eager import layout
from lowerkit.higher_order_ops._operator import map_impl
from lowerkit.higher_order_ops._traced import graph_repair, integer_outputs

# None for a leaf, and otherwise (type, context, children).
Outline = Any


def _each(function: Callable[..., Any], *lists: Any) -> list[Any]:
    """`list(map(function, *lists))`, without a loop variable that holds a tensor.

    Dynamo names a node after the first local variable that holds it, and backends see those names.
    """
    return [function(*items) for items in zip(*lists, strict=True)]


def _to_bits(x: Any, dtype: torch.dtype | None) -> Any:
    return x if dtype is None else integer_outputs.as_bits(x)


def _from_bits(x: Any, dtype: torch.dtype | None) -> Any:
    return x if dtype is None else integer_outputs.from_bits(x, dtype)


def _with_a_row(x: Any) -> Any:
    """The tensor, or one row of ones if it turns out to have none."""
    padded = torch.cat([x, x.new_ones((1, *x.shape[1:]))])
    # A slice would do, but its length could not be proven positive when the graph is traced again.
    return padded.index_select(0, torch.arange(torch.sym_max(x.size(0), 1), device=x.device))


def _as_output(leaf: Any) -> Any:
    if isinstance(leaf, (bool, torch.SymBool)):
        return torch.full((), leaf, dtype=torch.bool)
    if isinstance(leaf, (int, torch.SymInt)):
        return torch.full((), leaf, dtype=torch.int64)
    if leaf is not None and not isinstance(leaf, torch.Tensor):
        raise MapError(f"map: the body returned a {type(leaf).__name__}; {layout.RESULT_RULE}")
    return leaf


def _stacked(*column: Any) -> Any:
    return None if column[0] is None else torch.stack([_as_output(leaf) for leaf in column])


def _take_apart(tree: Any, leaves: list[Any]) -> Outline:
    """Appends a result's leaves to the list, and returns its outline.

    A TreeSpec would not do: it holds objects that Dynamo forgets at the end of the body.
    """
    kind = pytree._get_node_type(tree)
    if kind not in pytree.SUPPORTED_NODES:
        leaves.append(_as_output(tree))
        return None
    children, context = pytree.SUPPORTED_NODES[kind].flatten_fn(tree)
    return kind, context, [_take_apart(child, leaves) for child in children]


def _put_together(outline: Outline, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, context, children = outline
    children = [_put_together(child, leaves) for child in children]
    return pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)


def _check_leaves(xs: Any, leaves: list[Any]) -> None:
    def names() -> list[str]:
        return ["xs" + pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(xs)]

    for t in leaves:  # noqa: B007 - Dynamo names a lone input after this, as after stock's loop
        pass
    layout.check_mappable(leaves, names)
    for index, leaf in enumerate(leaves[1:], 1):
        if guard_or_false(leaf.size(0) != leaves[0].size(0)):
            raise layout.unequal_rows(names(), index, leaf.size(0), leaves[0].size(0))
        torch._check(leaf.size(0) == leaves[0].size(0))


def record(f: Callable[..., Any], xs: Any, args: tuple[Any, ...], is_kept: bool = False) -> Any:
    """Records one `map_impl` node. Dynamo traces this function.

    `is_kept` says that the graph outlives this call, as with export and make_fx. It may then run
    in another autograd state.
    """
    leaves, xs_spec = pytree.tree_flatten(xs)
    arg_leaves, args_spec = pytree.tree_flatten(args)
    _check_leaves(xs, leaves)
    count = leaves[0].size(0)
    operator, may_be_empty, has_tangents = map_impl, False, False
    is_kept = is_kept or torch.compiler.is_exporting()
    may_have_backward = is_kept or torch.is_grad_enabled()
    comptime(graph_repair.prepare_call)
    if has_tangents and count != 0:
        rows = zip(*[leaf.unbind() for leaf in leaves], strict=True)
        results = [f(pytree.tree_unflatten(row, xs_spec), *args) for row in rows]
        return pytree.tree_map(_stacked, *results)
    mapped = [_with_a_row(leaf) for leaf in leaves] if may_be_empty else leaves
    if may_be_empty and may_have_backward:
        has_rows = torch.full((), count, dtype=torch.int64, device="cpu") > 0  # noqa: F841
        comptime(graph_repair.note_padding)

    def body(*flat: Any) -> Any:
        row = pytree.tree_unflatten(flat[: len(mapped)], xs_spec)
        operands = iter(flat[len(mapped) :])
        flat_args = [next(operands) if isinstance(x, torch.Tensor) else x for x in arg_leaves]
        outputs: list[Any] = []
        outline = _take_apart(f(row, *pytree.tree_unflatten(flat_args, args_spec)), outputs)
        aliased = _each(lambda x: x is not None, outputs)
        comptime(graph_repair.find_aliased_outputs)
        copies = _each(lambda x, is_aliased: x.clone() if is_aliased else x, outputs, aliased)
        has_backward = any(_each(lambda x: x is not None and x.requires_grad, copies))
        needs_bits = has_backward and not torch.compiler.is_exporting()
        # The type of each integer output that travels as the bits of a float, or else None.
        disguised = _each(
            lambda x: x.dtype if needs_bits and integer_outputs.is_integral(x) else None, copies
        )
        note = outline, disguised  # noqa: F841
        comptime(graph_repair.pass_note_out)
        return tuple(_each(_to_bits, copies, disguised))

    stacked = operator(body, mapped, [x for x in arg_leaves if isinstance(x, torch.Tensor)])
    note: Any = None
    comptime(graph_repair.finish_call)
    outline, disguised = note
    columns = _each(_from_bits, stacked, disguised)
    if may_be_empty:
        columns = [x if x is None else x.narrow(0, 0, count) for x in columns]
    return _put_together(outline, iter(columns))


def compile_and_record(f: Callable[..., Any], xs: Any, args: tuple[Any, ...]) -> Any:
    _check_leaves(xs, pytree.tree_leaves(xs))  # Dynamo would wrap the error in one of its own
    # Dynamo would make a tensor of a float that has changed since it last traced this body.
    with torch._dynamo.config.patch(specialize_float=True):
        return _maybe_compile_and_run_fn(record, f, xs, args, get_proxy_mode() is not None)
