"""`map` over zero rows. Only the body knows its results' shapes, so it runs on a made-up row."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowerkit.higher_order_ops import eager
from lowerkit.higher_order_ops.interception import Interceptor, tensors_in, written


def _address(tensor: torch.Tensor) -> int | None:
    return torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else None


def _shapes_only(operator: Any, args: Any, kwargs: Any) -> Any:
    device = tensors_in((args, kwargs))[0].device
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
    shapes = operator(*args, **kwargs)
    return pytree.tree_map_only(torch.Tensor, lambda t: torch.ones_like(t, device=device), shapes)


class _Rehearsal(Interceptor):
    """Keeps operators from changing the caller's tensors, or failing over made-up values.

    Fake tensors would do both, but cannot branch, and would stay in a model that caches them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._made_here: set[int | None] = set()

    def intercept(self, operator: Any, args: Any, kwargs: Any) -> Any:
        targets = written(operator, args, kwargs)
        if spares := {id(x): x.clone() for x in targets if _address(x) not in self._made_here}:
            args, kwargs = pytree.tree_map(lambda x: spares.get(id(x), x), (args, kwargs))
        if kwargs.get("generator") is not None:
            kwargs = kwargs | {"generator": kwargs["generator"].clone_state()}
        try:
            result = operator(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            try:
                result = _shapes_only(operator, args, kwargs)
            except Exception:
                raise error from None
        given = set(map(_address, tensors_in((args, kwargs))))
        self._made_here |= set(map(_address, tensors_in(result))) - given
        return result


def _zeros(gradients: Any, _: Any) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in gradients)


def _silence_gradients(results: list[torch.Tensor], first_step: int, end_step: int) -> None:
    """A made-up row may have an infinite slope, and zero times that is NaN."""
    nodes, seen = [result.grad_fn for result in results], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen and first_step <= node._sequence_nr() < end_step:
            seen.add(node)
            node.register_hook(_zeros)
            nodes.extend(following for following, _ in node.next_functions)


def made_up_row(empty: torch.Tensor) -> torch.Tensor:
    """Ones, derived from the tensor so that gradients, tangents and batching reach the body."""
    if empty.is_floating_point() or empty.is_complex():
        return (empty.sum(0) + 1).to(empty.dtype)
    return empty.new_ones(empty.shape[1:])


def empty_results(body: Callable[[Any], Any], xs: Any) -> Any:
    accelerated = [leaf.device for leaf in tensors_in(xs) if not (leaf.is_cpu or leaf.is_meta)]
    device_type = accelerated[0].type if accelerated else "cpu"
    first_step = torch._C._autograd._get_sequence_nr()
    with torch.random.fork_rng(accelerated, device_type=device_type), _Rehearsal():
        one_row = eager.stack([body(pytree.tree_map(made_up_row, xs))])
    _silence_gradients(tensors_in(one_row), first_step, torch._C._autograd._get_sequence_nr())
    return pytree.tree_map_only(torch.Tensor, lambda column: column[:0].clone(), one_row)
