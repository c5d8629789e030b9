"""Computes the permutes and reshapes that the Arm passes fold into constants."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lowerkit._weights import torch_memory
from lowerkit._weights.tensor import to_numpy

_aten = torch.ops.aten


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """Makes a tensor contiguous, with a fresh copy's strides even along axes of size one."""
    if tensor.is_contiguous():
        return tensor.view(-1).view(tensor.shape)
    array = to_numpy(torch_memory.as_array(tensor, pin=False))
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(tensor.dtype).view(tensor.shape)


def _permute(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return _contiguous(tensor.permute(order))


def _reshape(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return _contiguous(tensor).view(shape)


_FOLDS: dict[Any, Callable[..., torch.Tensor]] = {
    _aten.permute_copy.default: _permute,
    _aten.view_copy.default: _reshape,
    torch.Tensor.contiguous: lambda tensor: (
        tensor if tensor.is_contiguous() else _contiguous(tensor)
    ),
}


def _suits_engine(tensor: Any) -> bool:
    return (
        type(tensor) in torch_memory.PLAIN_CLASSES
        and torch_memory.is_viewable(tensor)
        and tensor.numel() > 1
        and tensor.dtype is not torch.float4_e2m1fn_x2
    )


class EngineFolds(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A mode in which our tensor engine computes permutes, reshapes and `contiguous()`.

    A result shares its source's memory where it can, since no pass writes into a constant.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _FOLDS and not kwargs and _suits_engine(args[0]):
            return _FOLDS[function](args[0].detach(), *args[1:])
        return function(*args, **kwargs or {})
