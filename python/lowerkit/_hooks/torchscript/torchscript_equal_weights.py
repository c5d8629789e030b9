"""Has the exporter compare only the weights whose samples agree, when it merges equal ones."""

from types import ModuleType
from typing import Any

import torch

from lowerkit._frames import as_if_direct
from lowerkit._hooks.contract import Patch, Stock, require_mentions, this_thread
from lowerkit.onnx._torchscript import weight_steps

_DEDUPLICATE = "_jit_pass_onnx_deduplicate_initializers"


def install(host: ModuleType, patch: Patch) -> None:
    require_mentions(host._export, [_DEDUPLICATE])

    def deduplicate(stock: Stock, *args: Any) -> Any:
        stock = as_if_direct(stock)
        if this_thread.scope is None:
            return stock(*args)
        patch.count_step()
        return weight_steps.deduplicate(stock, *args)

    patch.wrap(torch._C, _DEDUPLICATE, deduplicate)
