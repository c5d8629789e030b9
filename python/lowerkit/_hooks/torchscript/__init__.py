"""Hooks on the TorchScript exporter, which `torch.onnx.export(dynamo=False)` runs.

One of lowerkit's own modules may be what is importing torch.onnx when these are installed. So a
hook reads the names in such a module only when it is called.
"""

import importlib
from types import ModuleType


def exporter_module(name: str) -> ModuleType:
    return importlib.import_module(f"torch.onnx._internal.torchscript_exporter.{name}")
