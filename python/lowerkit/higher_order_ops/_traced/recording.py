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
    """Unlike a TreeSpec, an outline has no object that Dynamo forgets at the end of the body."""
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


def _checked_leaves(xs: Any) -> tuple[list[Any], Any]:
    leaves, spec = pytree.tree_flatten(xs)

    def names() -> list[str]:
        return ["xs" + pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(xs)]

    layout.check_mappable(leaves, names)
    for index, leaf in enumerate(leaves[1:], 1):
        if guard_or_false(leaf.size(0) != leaves[0].size(0)):
            raise layout.unequal_rows(names(), index, leaf.size(0), leaves[0].size(0))
        torch._check(leaf.size(0) == leaves[0].size(0))
    return leaves, spec


def record(f: Callable[..., Any], xs: Any, args: tuple[Any, ...], is_kept: bool = False) -> Any:
    """A graph that is kept, unlike one of `torch.compile`, may run in another autograd state."""
    leaves, xs_spec = _checked_leaves(xs)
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
    arg_leaves, args_spec = pytree.tree_flatten(args)

    def body(*flat: Any) -> Any:
        row = pytree.tree_unflatten(flat[: len(mapped)], xs_spec)
        operands = iter(flat[len(mapped) :])
        flat_args = [next(operands) if isinstance(x, torch.Tensor) else x for x in arg_leaves]
        outputs: list[Any] = []
        outline = _take_apart(f(row, *pytree.tree_unflatten(flat_args, args_spec)), outputs)
        aliased = [leaf is not None for leaf in outputs]
        comptime(graph_repair.find_aliased_outputs)
        copies = [x.clone() if copy else x for x, copy in zip(outputs, aliased, strict=True)]
        has_backward = any(x is not None and x.requires_grad for x in copies)
        needs_bits = has_backward and not torch.compiler.is_exporting()
        disguised = [
            x.dtype if needs_bits and integer_outputs.is_integral(x) else None for x in copies
        ]
        note = outline, disguised  # noqa: F841
        comptime(graph_repair.pass_note_out)
        pairs = zip(copies, disguised, strict=True)
        return tuple([x if dtype is None else integer_outputs.as_bits(x) for x, dtype in pairs])

    stacked = operator(body, mapped, [x for x in arg_leaves if isinstance(x, torch.Tensor)])
    note: Any = None
    comptime(graph_repair.finish_call)
    outline, disguised = note
    pairs = zip(stacked, disguised, strict=True)
    columns = [x if dtype is None else integer_outputs.from_bits(x, dtype) for x, dtype in pairs]
    if may_be_empty:
        columns = [x if x is None else x.narrow(0, 0, count) for x in columns]
    return _put_together(outline, iter(columns))


def compile_and_record(f: Callable[..., Any], xs: Any, args: tuple[Any, ...]) -> Any:
    _checked_leaves(xs)  # Dynamo would wrap the error in one of its own
    # Dynamo would make a tensor of a float that has changed since it last traced this body.
    with torch._dynamo.config.patch(specialize_float=True):
        return _maybe_compile_and_run_fn(record, f, xs, args, get_proxy_mode() is not None)
