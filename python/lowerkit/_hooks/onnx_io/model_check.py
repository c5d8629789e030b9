"""Has `onnx.checker.check_model` check a skeleton, for a model and for a path."""

from types import ModuleType

from lowerkit._hooks.contract import Patch, require_parameters
from lowerkit._hooks.onnx_io import require_protobuf, serve


def install(host: ModuleType, patch: Patch) -> None:
    require_protobuf()
    require_parameters(host.checker.check_model, "model", "full_check")
    serve(patch, host.checker, "check_model", "checking.check")
