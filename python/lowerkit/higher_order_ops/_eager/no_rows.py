"""`map` over zero rows. Only the body knows its results' shapes, so it runs on a made-up row."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from lowerkit.higher_order_ops._eager import loop
from lowerkit.higher_order_ops._eager.interception import Interceptor, tensors_in, written

_AUGMENTED = (
    "add",
    "sub",
    "mul",
    "div",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_WRITING_METHODS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED)}
_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def _address(tensor: torch.Tensor) -> int | None:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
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

    def spares(self, targets: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Copies each target that is older than the rehearsal. Returns the copies by id."""
        return {id(x): x.clone() for x in targets if _address(x) not in self._made_here}

    def intercept(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if spares := self.spares(written(operator, args, kwargs)):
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
        made = set(map(_address, tensors_in(result))) - {None}
        if operator is torch.ops.aten.lift_fresh.default:  # a literal
            self._made_here |= made
        # A sparse tensor has no address, so only the schema tells that its values are a view.
        elif not getattr(operator, "is_view", False):
            self._made_here |= made - set(map(_address, tensors_in((args, kwargs))))
        return result


def _targets(function: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a function of torch changes in place. Most have no schema that says so."""
    if isinstance(function, torch._ops.OpOverload):
        return written(function, args, kwargs)
    name = getattr(function, "__name__", "")
    is_marked = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if is_marked or name in _WRITING_METHODS or kwargs.get("inplace"):
        return tensors_in([*args, *kwargs.values()][:1])
    return tensors_in(kwargs.get("out"))


def _looked_up(table: torch.Tensor, index: Any) -> Any:
    """`table[index]`, but a made-up row if the table is empty.

    A body that maps over `arange(len(table))` would otherwise fail on its made-up index.
    """
    try:
        return table[index]
    except IndexError:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        is_scalar = isinstance(first, torch.Tensor) and first.dim() == 0
        if table.dim() == 0 or not (is_scalar or type(first) is int):
            raise
    return made_up_row(table[:0])[tuple(rest)]


def _steps_behind(results: list[torch.Tensor], wanted: Callable[[Any], bool]) -> Iterator[Any]:
    nodes, seen = [result.grad_fn for result in results], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen and wanted(node):
            seen.add(node)
            yield node
            nodes.extend(following for following, _ in node.next_functions)


class _AutogradShield(TorchFunctionMode):  # type: ignore[misc]
    """Protects the caller's autograd histories, versions and gradients from the body.

    `_Rehearsal` cannot, since it works below autograd.
    """

    def __init__(self, rehearsal: _Rehearsal) -> None:
        super().__init__()
        self._rehearsal = rehearsal
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def _note_gradients(self, tensors: list[torch.Tensor]) -> None:
        for x in tensors:
            if id(x) not in self._gradients and (x.is_leaf or x.retains_grad):
                self._gradients[id(x)] = (x, x.grad)

    def _prepare_backward(self, given: list[torch.Tensor]) -> None:
        steps = _steps_behind(given, lambda _: True)
        self._note_gradients([step.variable for step in steps if hasattr(step, "variable")])
        for x, gradient in self._gradients.values():
            if gradient is not None and x.grad is gradient:
                x.grad = gradient.clone()  # autograd adds to it in place

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        given = tensors_in((args, kwargs))
        self._note_gradients(given)
        if function is torch.Tensor.__getitem__:
            return _looked_up(*args)
        if function in _BACKWARDS:
            self._prepare_backward(given)
            # The graph may reach into the caller's, whose saved tensors must outlive this.
            return function(*args, **kwargs | {"retain_graph": True})
        if not (spares := self._rehearsal.spares(_targets(function, args, kwargs))):
            return function(*args, **kwargs)
        args, kwargs = pytree.tree_map(lambda x: spares.get(id(x), x), (args, kwargs))
        # `model.total += row` stores what it gets back.
        originals = {id(spares[id(x)]): x for x in given if id(x) in spares}
        return pytree.tree_map(lambda x: originals.get(id(x), x), function(*args, **kwargs))

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for x, gradient in self._gradients.values():
            if (x.is_leaf or x.retains_grad) and x.grad is not gradient:
                x.grad = gradient


def _zeros(gradients: Any, _: Any) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in gradients)


def _silence_gradients(results: list[torch.Tensor], first_step: int, end_step: int) -> None:
    """Makes each backward step of the made-up row give zeros.

    The row may have an infinite slope, and zero times that is NaN.
    """
    for step in _steps_behind(results, lambda node: first_step <= node._sequence_nr() < end_step):
        step.register_hook(_zeros)


def made_up_row(empty: torch.Tensor) -> torch.Tensor:
    """A row of ones, derived from the tensor so that gradients, tangents and batching reach it."""
    if empty.is_floating_point() or empty.is_complex():
        return (empty.sum(0) + 1).to(empty.dtype)
    return empty.new_ones(empty.shape[1:])


def empty_results(body: Callable[[Any], Any], xs: Any) -> Any:
    accelerated = [leaf.device for leaf in tensors_in(xs) if not (leaf.is_cpu or leaf.is_meta)]
    device_type = accelerated[0].type if accelerated else "cpu"
    first_step = torch._C._autograd._get_sequence_nr()
    with (
        torch.random.fork_rng(accelerated, device_type=device_type),
        _Rehearsal() as rehearsal,
        _AutogradShield(rehearsal),
    ):
        try:
            one_row = loop.stack([body(pytree.tree_map(made_up_row, xs))])
        except Exception as error:
            error.add_note(
                "map has no rows, so it ran the body on a row of ones to learn its shapes"
            )
            raise
    _silence_gradients(tensors_in(one_row), first_step, torch._C._autograd._get_sequence_nr())
    return pytree.tree_map_only(torch.Tensor, lambda column: column[:0].clone(), one_row)
