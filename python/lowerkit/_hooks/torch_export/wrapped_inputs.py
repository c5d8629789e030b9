"""Wraps each weight for `run_decompositions` without asking three modes for its device."""

from types import ModuleType
from typing import Any

import torch
from torch._subclasses import functional_tensor
from torch._subclasses.fake_tensor import FakeTensor

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._tracing.layouts import is_overheard

_KEYS = torch._C._TorchDispatchModeKey
_DEVICE = torch.ops.prim.device.default


def _has_only_torchs_modes() -> bool:
    modes = [
        torch._C._get_dispatch_mode(key) for key in (_KEYS.FAKE, _KEYS.FUNCTIONAL, _KEYS.PROXY)
    ]
    return bool(torch._C._len_torch_dispatch_stack() == len(modes) - modes.count(None))


def _count_the_question() -> None:
    """The tracer would have counted it, and a later node's `torch_fn` may show that count."""
    mode: Any = torch._C._get_dispatch_mode(_KEYS.PROXY)
    if mode is not None and is_overheard():
        counts = mode.tracer.torch_fn_counts
        counts[_DEVICE] = counts.get(_DEVICE, 0) + 1


def install(_: ModuleType, patch: Patch) -> None:
    steps = "FunctionalTensor.to_functional", "FunctionalTensor.__new__"
    require_fingerprint(
        functional_tensor,
        steps,
        {"4b6845aeb7": "torch 2.13 and 2.14", "e8e22f74cf": "torch 2.15 and 2.16"},
    )

    def build(stock: Stock) -> Stock:
        def to_functional(x: Any) -> Any:
            is_static = type(x) is FakeTensor and not x._has_symbolic_sizes_strides
            if this_thread.scope is None or not is_static or not _has_only_torchs_modes():
                return stock(x)
            patch.count_step()
            _count_the_question()
            with torch._C._DisableTorchDispatch():
                return stock(x)

        return to_functional

    patch.layer(functional_tensor.FunctionalTensor, "to_functional", build)
