"""Lets calls that quantize or dequantize share their work, whatever their scales are."""

from types import ModuleType

import torch

from lowerkit._hooks.contract import Patch, entry, require_fingerprint
from lowerkit._tracing.operators import QUANTIZING

_NAMES = [f"{x}_per_{y}" for x in ("quantize", "dequantize") for y in ("tensor", "channel")]


def install(host: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        host, [f"{name}_meta" for name in _NAMES], {"1fd000b924": "torch 2.13 to 2.16"}
    )
    for name in _NAMES:
        operator = getattr(torch.ops.quantized_decomposed, name).default
        patch.put(entry(QUANTIZING, id(operator)), name.endswith("tensor"))
