"""A dispatch mode that sees each operator of a body, below autograd."""

from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# Batch and instance norm write to these, though their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")


def _hide_from_dynamo(function: Any) -> bool:
    """Tells Dynamo never to compile the function. Returns False if this torch has no way to."""
    try:
        eval_frame = torch._C._dynamo.eval_frame
        skip = eval_frame._FrameAction.SKIP
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    except (AttributeError, TypeError):
        return False
    return True


class Interceptor(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's own way imports Dynamo, which takes seconds, so it is only our second choice.
        return not _hide_from_dynamo(cls.__torch_dispatch__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise Dynamo gives up on each function that it meets here, for the rest of the
        # process, and every later torch.cond fails.
        return True

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.intercept(operator, args, kwargs or {})

    def intercept(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _parameters(operator: Any) -> list[Any]:
    return operator._schema.arguments if isinstance(operator, torch._ops.OpOverload) else []


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = _parameters(operator)
    defaults = {each.name: each.default_value for each in parameters}
    return defaults | {each.name: x for each, x in zip(parameters, args, strict=False)} | kwargs


def written(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that the operator changes in place."""
    given = named_arguments(operator, args, kwargs)
    return tensors_in(
        [
            given[each.name]
            for each in _parameters(operator)
            if each.name in _STATISTICS or (each.alias_info and each.alias_info.is_write)
        ]
    )
