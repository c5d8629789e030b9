"""Reads a file in `onnx.load` one weight at a time, and never holds it whole."""

from types import ModuleType

from lowerkit._hooks.contract import Patch, require_mentions, require_parameters
from lowerkit._hooks.onnx_io import require_protobuf, serve


def install(host: ModuleType, patch: Patch) -> None:
    require_protobuf()
    require_parameters(host.load_model, "f", "format")
    require_mentions(host.load_model, ["_load_bytes", "_get_file_path", "_get_serializer"])
    serve(patch, host, "load_model", "from_file.load")
