"""Keeps autograd from holding each convolution's output for its batch norm, during the trace."""

import sys
from types import ModuleType
from typing import Any

import torch

from lowerkit._hooks.contract import Patch, Stock, require_parameters
from lowerkit.onnx._torchscript import activations, weight_steps

# The tracer asks the function that this makes for the name of each result that a later call reads.
# So it sees them in time, and adds no frame to the model's calls.
_NAMER = "_create_interpreter_name_lookup_fn"


def install(_: ModuleType, patch: Patch) -> None:
    tracing = sys.modules["torch.jit._trace"]
    require_parameters(getattr(tracing, _NAMER), "frames_up", exactly=True)

    def make_namer(stock: Stock, frames_up: int = 1) -> Any:
        if weight_steps.this_export.get() is None:
            return stock(frames_up)
        name_in_caller = stock(frames_up + 1)

        def name(result: Any) -> Any:
            if type(result) is torch.Tensor and activations.release_input(result):
                patch.count_step()
            return name_in_caller(result)

        return name

    patch.wrap(tracing, _NAMER, make_namer)
