"""The forms that docs/differences.md lists as refused by stock and converted by us."""

import pytest
import torch
import torch.ao.nn.quantized as nnq
import torch.nn.functional as F
from torch import nn

from nnapi.conversion import check, flexible, sample

WEIGHT, BIAS = torch.arange(16.0).view(4, 4), torch.arange(4.0)
IMAGE = 2, 4, 6, 6

# The function, the shape, whether it is channels-last, and the flexible axes.
FORMS = {
    "flexible channels": (nn.Conv2d(4, 2, 1), IMAGE, False, [1]),
    "addmm": (lambda x: torch.addmm(BIAS, x, WEIGHT, alpha=2, beta=3), (3, 4), False, []),
    "alpha": (lambda x: torch.add(x, x, alpha=2), (3, 4), False, []),
    "number": (lambda x: x * 2, (3, 4), False, []),
    "ranks": (lambda x: x + BIAS, (3, 4), False, []),
    "hardtanh": (nn.Hardtanh(-2, 3), (3, 4), False, []),
    "divisor": (nn.AvgPool2d(2, 2, divisor_override=3), IMAGE, False, []),
    "mean": (lambda x: x.mean([1]), IMAGE, True, []),
    "resized batch": (lambda x: F.interpolate(x, scale_factor=2.0), IMAGE, False, [0]),
    "flatten": (nn.Flatten(), IMAGE, True, []),
    "reshape": (lambda x: x.reshape(2, 4, 36), IMAGE, True, []),
    "flexible reshape": (lambda x: x.reshape(-1, 2), (3, 4), False, [0]),
    "flexible flatten": (nn.Flatten(), IMAGE, False, [2]),
    "flexible slice": (lambda x: x[1:], (3, 4), False, [0]),
    "quantizing": (nnq.Quantize(0.1, 99, torch.quint8), IMAGE, False, []),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_of_one_input(form):
    function, shape, nhwc, axes = FORMS[form]
    x = sample(*shape, nhwc=nhwc)
    check(function, x, declared=[flexible(x, *axes) if axes else x], stock_is="refuses")


@pytest.mark.parametrize("function", [torch.add, lambda a, b: torch.cat([a, b], 1)])
def test_mixed_layouts(function):
    check(function, sample(*IMAGE), sample(*IMAGE, nhwc=True), stock_is="refuses")
