"""Exports and runs ONNX models."""

import io

import numpy as np
import onnx
import onnxruntime
import torch


def traced_bytes(model, inputs, **options):
    """What the TorchScript exporter writes, with whatever is patched now."""
    file = io.BytesIO()
    torch.onnx.export(model, inputs, file, dynamo=False, **options)
    return file.getvalue()


def assert_computes(source, model, inputs):
    """The checker accepts the file or bytes, and onnxruntime agrees with eager PyTorch."""
    source = source if isinstance(source, bytes) else str(source)
    onnx.checker.check_model(source)
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    feed = {value.name: x.numpy() for value, x in zip(session.get_inputs(), inputs, strict=True)}
    with torch.no_grad():
        expected = model(*inputs).numpy()
    np.testing.assert_allclose(session.run(None, feed)[0], expected, rtol=1e-4, atol=1e-4)


class Computed(torch.nn.Module):
    """A module that is `function(self, *inputs)`, with the given parameters and submodules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                part = torch.nn.Parameter(part, requires_grad=False)
            setattr(self, name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def layers(width=64, dtype=torch.float32):
    """Two layers whose weights are folded into transposed views."""
    linear = torch.nn.Linear
    model = torch.nn.Sequential(linear(width, 2 * width), torch.nn.ReLU(), linear(2 * width, 40))
    return model.to(dtype).eval(), (torch.randn(2, 3, width).to(dtype),)
