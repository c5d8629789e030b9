"""Computes the statistics of a batch norm that has none stored, at any batch size.

Stock needs a static batch for this, which it has wherever it has frozen the traced sizes.
"""

from types import ModuleType
from typing import Any

import torch

from lowerkit._hooks.contract import Patch, Stock, require_parameters
from lowerkit._hooks.torchscript import exporter_module

_OPSET = 13


def install(_: ModuleType, patch: Patch) -> None:
    helpers = exporter_module("symbolic_helper")
    parameters = "g", "input", "weight", "bias", "running_mean", "running_var"
    require_parameters(helpers._batchnorm_helper, *parameters, exactly=True)

    def operands(
        stock: Stock,
        g: Any,
        input: Any,
        weight: Any,
        bias: Any,
        running_mean: Any,
        running_var: Any,
    ) -> Any:
        if g.opset >= _OPSET and any(map(helpers._is_none, (running_mean, running_var))):
            sizes = helpers._get_tensor_sizes(input)
            if sizes and sizes[0] is None:
                patch.count_step()
                dims = g.op("Constant", value_t=torch.tensor([0, *range(2, len(sizes))]))
                moments = exporter_module("symbolic_opset9")._var_mean
                running_var, running_mean = moments(g, input, dims, False, False)
        return stock(g, input, weight, bias, running_mean, running_var)

    patch.wrap(helpers, "_batchnorm_helper", operands)
