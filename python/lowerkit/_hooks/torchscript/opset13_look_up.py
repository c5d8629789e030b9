"""Finds an operator's function for an opset in C."""

from types import ModuleType
from typing import Any

from lowerkit import _C
from lowerkit._hooks.contract import Patch, require_fingerprint, require_parameters
from lowerkit._hooks.torchscript import exporter_module

_FINGERPRINTS = {"a9b93b3635": "torch 2.9 to 2.16"}


def install(host: ModuleType, patch: Patch) -> None:
    registration = exporter_module("registration")
    group_type = registration._SymbolicFunctionGroup
    require_parameters(group_type.get, "self", "opset")
    replaced = ["_SymbolicFunctionGroup.get", "_dispatch_opset_version", "OverrideDict.__getitem__"]
    require_fingerprint(registration, replaced, _FINGERPRINTS)
    base_opset = host._constants.ONNX_BASE_OPSET

    def get(self: Any, opset: int) -> Any:
        patch.count_step()
        return _C.opset_find(self._functions._merged, opset, base_opset)

    patch.replace(group_type, "get", get)
