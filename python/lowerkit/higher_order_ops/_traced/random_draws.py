"""Right gradients for a traced body that draws random numbers.

The backward of `map_impl` runs the body again, and would draw other numbers. So one map makes
the draws, outside of autograd, and a second one gets them as more tensors to map over.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.utils import materialize_as_graph
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree

from lowerkit.errors import MapError
from lowerkit.higher_order_ops._eager.interception import (
    Interceptor,
    named_arguments,
    tensors_in,
    written,
)
from lowerkit.higher_order_ops._eager.kernel import is_symbolic, map_dense
from lowerkit.higher_order_ops._operator import map_impl

_DROPOUT = torch.ops.aten.native_dropout.default
# An operator that can draw does not if one of these arguments is zero or false.
_SWITCHES = ("dropout_p", "dropout", "train", "training")


class _Draw(NamedTuple):
    step: int  # among the operators that might have drawn
    operator: Any
    # For each leaf of the result: whether it is a tensor, and else its value.
    leaves: list[tuple[bool, Any]]
    spec: Any


class _RandomSteps(Interceptor):
    """Hands the operators that may draw to `run_step`."""

    def __init__(self) -> None:
        super().__init__()
        self.step = 0

    def run_step(self, operator: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def run(self, body: Callable[..., Any], args: Sequence[Any]) -> Any:
        # It decides how dropout decomposes, which must be the same forward and backward.
        with enable_python_dispatcher(), self:
            return body(*args)

    def intercept(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(operator, torch._ops.HigherOrderOperator):
            if torch.Tag.nondeterministic_seeded not in operator.tags:
                return operator(*args, **kwargs)
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            given = named_arguments(operator, args, kwargs)
            if any(given.get(name) == 0 for name in _SWITCHES):
                return operator(*args, **kwargs)
        self.step += 1
        return self.run_step(operator, args, kwargs)


class _Recorder(_RandomSteps):
    def __init__(self) -> None:
        super().__init__()
        self.script: list[_Draw] = []
        self.drawn: list[torch.Tensor] = []

    def _run_control_flow(self, operator: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        """The result, and whether a subgraph drew."""
        inner = _Recorder()

        def watched(subgraph: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *flat: inner.run(subgraph, flat)

        result = operator(*(watched(x) if callable(x) else x for x in args), **kwargs)
        if inner.script and any(x.requires_grad for x in tensors_in(args)):
            raise MapError(
                f"map: the body draws random numbers inside {operator.name()}, whose backward "
                "would draw others; draw them before it, and pass them in"
            )
        return result, bool(inner.script)

    def run_step(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(operator, torch._ops.HigherOrderOperator):
            result, has_drawn = self._run_control_flow(operator, args, kwargs)
            if not has_drawn:
                return result
        else:
            result = operator(*args, **kwargs)
        kept = result[1] if operator is _DROPOUT else result
        self.drawn += [x.clone() for x in tensors_in((written(operator, args, kwargs), kept))]
        leaves, spec = pytree.tree_flatten(kept)
        marked = [(True, None) if isinstance(x, torch.Tensor) else (False, x) for x in leaves]
        self.script.append(_Draw(self.step, operator, marked, spec))
        return result


class _Player(_RandomSteps):
    def __init__(self, script: list[_Draw], drawn: Iterator[torch.Tensor]) -> None:
        super().__init__()
        self.script, self.drawn = {draw.step: draw for draw in script}, drawn

    def run_step(self, operator: Any, args: Any, kwargs: Any) -> Any:
        draw = self.script.get(self.step)
        if draw is None and isinstance(operator, torch._ops.HigherOrderOperator):
            return operator(*args, **kwargs)
        if draw is None or draw.operator is not operator:
            raise MapError(f"map: the body runs {operator} only when it is differentiated")
        targets = tensors_in(written(operator, args, kwargs))
        for target in targets:
            target.copy_(next(self.drawn))
        leaves = [next(self.drawn).clone() if is_tensor else x for is_tensor, x in draw.leaves]
        if targets and operator._schema.returns[0].alias_info is not None:
            return targets[0]
        kept = pytree.tree_unflatten(leaves, draw.spec)
        if operator is _DROPOUT:
            x, share = args[:2]
            return x * kept * (0.0 if share == 1 else 1 / (1 - share)), kept
        return kept


def _detached(values: Sequence[Any]) -> list[Any]:
    return [x.detach() if isinstance(x, torch.Tensor) else x for x in values]


def _example_row(xs: Sequence[Any], operands: Sequence[Any]) -> tuple[Any, ...]:
    return *(torch.select_copy(x, 0, 0) for x in xs), *operands


def _draws_on(body: Callable[..., Any], row: Sequence[Any]) -> bool:
    recorder = _Recorder()
    recorder.run(body, row)
    return bool(recorder.script)


def does_draw(body: Any, xs: Sequence[Any], operands: Sequence[Any], *, is_tracked: bool) -> bool:
    """Tries the body on a fake row. If it is tracked, draws that cannot be fixed are refused."""
    row = _example_row(xs, operands)
    return _draws_on(body, row if is_tracked else _detached(row))


def _may_draw(body: Any) -> bool:
    """Whether a graph of torch's operators has one that can draw. Any other body might."""
    if not isinstance(body, torch.fx.GraphModule):
        return not hasattr(body, "lowerkit_replays")
    graphs = [each.graph for each in body.modules() if isinstance(each, torch.fx.GraphModule)]
    return not all(_is_steady(node) for graph in graphs for node in graph.nodes)


def _is_steady(node: Any) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return torch.Tag.nondeterministic_seeded not in node.target.tags
    is_structure = isinstance(node.target, torch._ops.HigherOrderOperator) or (
        getattr(node.target, "__module__", None) == "_operator"
    )
    return is_structure or not node.op.startswith("call")


def would_draw_again(body: Any, xs: Sequence[Any], operands: Sequence[Any]) -> bool:
    """As `does_draw`, for a `map_impl` that is being traced for a backward."""
    if not _may_draw(body):
        return False
    found: list[bool] = []

    def probe(*row: Any) -> list[Any]:
        found.append(_draws_on(body, row))
        return []

    # In a graph of its own, so that nothing of the trial stays in the caller's.
    with disable_proxy_modes_tracing():
        materialize_as_graph(probe, _example_row(xs, operands))
    return any(found)


def map_with_fixed_draws(body: Callable[..., Any], xs: list[Any], operands: list[Any]) -> Any:
    """Stands for `map_impl` in Dynamo's graph, and becomes two of them when that is traced."""
    if not is_symbolic(xs):
        return map_dense(body, xs, operands)
    # Kept on the body: while an outer map replays its draws, this one's `draw` does not run.
    script: list[_Draw] = vars(body).setdefault("lowerkit_draws", [])

    def draw(*flat: Any) -> list[torch.Tensor]:
        recorder = _Recorder()
        recorder.run(body, flat)
        script[:] = recorder.script
        return recorder.drawn

    drawn = map_impl(draw, _detached(xs), _detached(operands))
    end = len(xs) + len(drawn)

    def use(*flat: Any) -> Any:
        return _Player(script, iter(flat[len(xs) : end])).run(body, flat[: len(xs)] + flat[end:])

    use.lowerkit_replays = True  # type: ignore[attr-defined]
    return map_impl(use, [*xs, *drawn], operands)
