"""Streams the weights in `onnx.save`, and puts the files in place whole."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_mentions, require_parameters
from lowerkit._hooks.onnx_io import require_protobuf, serve


def install(host: ModuleType, patch: Patch) -> None:
    require_protobuf()
    helper = host.external_data_helper
    require_parameters(host.save_model, "proto", "f", "format")
    require_mentions(host.save_model, ["_get_file_path", "serialize_proto", "_save_bytes"])
    require_parameters(helper.save_external_data, "tensor", "base_path", exactly=True)

    def save_external_data(stock: Stock, tensor: Any, base_path: str) -> Any:
        from lowerkit.onnx._io.saving import new_data_files

        files = new_data_files.get()
        return stock(tensor, files.folder_for(tensor, base_path) if files else base_path)

    serve(patch, host, "save_model", "saving.save")
    patch.wrap(helper, "save_external_data", save_external_data)
