"""Lets go of a convolution's output that only a batch norm's backward would read.

The exporter traces with autograd on, and those outputs are half of what autograd then holds. A
model may still run a backward, in its `forward` or later. The convolution then runs again.
"""

import contextlib
from typing import Any

import torch

from lowerkit._weights import lazy_copies

_NORMS = ("NativeBatchNormBackward0", "CudnnBatchNormBackward0")
_SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


class _Convolution:
    """A call's operands. Autograd holds them anyway."""

    def __init__(self, step: Any, bias: torch.Tensor | None) -> None:
        self._operands = step._saved_input, step._saved_weight, bias
        self._settings = [getattr(step, f"_saved_{name}") for name in _SETTINGS]
        self._versions = self._versions_now()

    def _versions_now(self) -> list[int]:
        return [operand._version for operand in self._operands if operand is not None]

    def run(self) -> torch.Tensor:
        if self._versions_now() != self._versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: an operand of a convolution that was traced for ONNX"
            )
        with torch.no_grad(), torch._C._DisableAutocast():
            return torch.convolution(*self._operands, *self._settings)


def release_input(result: torch.Tensor) -> bool:
    """Whether this is a batch norm's result, and autograd no longer holds its input."""
    norm: Any = result.grad_fn
    if type(norm).__name__ not in _NORMS or result.nbytes < lazy_copies.MIN_BYTES:
        return False
    step = norm.next_functions[0][0]
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(result)
    if type(step).__name__ != "ConvolutionBackward0" or is_transformed:
        return False
    # A checkpoint, or the user's own hooks, already decide what is kept.
    saved = norm._raw_saved_input
    if saved.unpack_hook or step._raw_saved_input.unpack_hook:
        return False
    # Autograd leads to a bias only if that is a leaf with a gradient.
    bias = getattr(step.next_functions[2][0], "variable", None)
    if bias is None and any(step._saved_bias_sym_sizes_opt or ()):
        return False
    with contextlib.suppress(RuntimeError):  # an operand has changed since, or was freed
        if norm._saved_input._version == 0:  # nothing has written to the output
            convolution = _Convolution(step, bias)
            saved.register_hooks(lambda _: convolution, _Convolution.run)
            return True
    return False
