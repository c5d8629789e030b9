"""Converts a small classifier to NNAPI, checks it against PyTorch, and saves it.

Usage: python examples/nnapi_convert.py [model.pt]
"""

import sys

import torch
from torch import nn
from torch.backends._nnapi import prepare

import lowerkit
import lowerkit.nnapi

model = nn.Sequential(
    nn.Conv2d(3, 16, 3, stride=2),
    nn.Hardswish(),
    nn.Conv2d(16, 32, 3, dilation=2, groups=4),
    nn.MaxPool2d(2, ceil_mode=True),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(32, 10),
).eval()
traced = torch.jit.trace(model, torch.randn(1, 3, 64, 64))

# A size of 0 is settled by the first call on the device.
declared = torch.zeros(1, 3, 0, 0)
declared.nnapi_nhwc = True
with lowerkit.patched("nnapi"):
    converted = prepare.convert_model_to_nnapi(traced, [declared])

image = torch.randn(1, 3, 96, 128)
torch.testing.assert_close(lowerkit.nnapi.run(converted, image), model(image))
print("Matches eager PyTorch. Android API level:", lowerkit.nnapi.api_level(converted))
converted.save(sys.argv[1] if len(sys.argv) > 1 else "model.pt")
