"""Measures how this PyTorch rounds in quantize_per_tensor.

Its builds differ: some add the zero point after they round to even, and some before, in a fused
multiply-add. So we ask it where each step begins.
"""

import torch

_STEPS = 256
_HALVINGS = 32  # of the distance between two steps, which ends at neighbouring floats


def step_starts(scale: float, zero_point: int) -> torch.Tensor:
    """The least float32 that is quantized to each step of quint8. Step 0 has its own value."""
    steps = torch.arange(_STEPS, dtype=torch.float64, device="cpu")
    below, above = (((steps - zero_point - lag) * scale).float() for lag in (1, 0))
    below[0] = above[0]
    for _ in range(_HALVINGS):
        middle = ((below.double() + above) / 2).float()
        quantized = torch.quantize_per_tensor(middle, scale, zero_point, torch.quint8)
        is_reached = quantized.int_repr() >= steps
        below, above = below.where(is_reached, middle), middle.where(is_reached, above)
    return above
