"""Adds up `ModelProto.ByteSize`, where protobuf would serialize the whole model to measure it."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, this_thread
from lowerkit._hooks.onnx_io import require_protobuf


def install(host: ModuleType, patch: Patch) -> None:
    require_protobuf()
    from google.protobuf.internal import api_implementation

    def byte_size(stock: Stock, model: Any) -> Any:
        if this_thread.scope is None:
            from lowerkit.onnx._io import from_memory, outline

            try:
                size = from_memory.byte_size(model)
            except outline.LeftToStockError as error:
                patch.count_skipped_step(str(error))
            else:
                patch.count_call()
                return size
        return stock(model)

    if api_implementation.Type() == "upb":  # the others add the size up themselves
        patch.wrap(host.ModelProto, "ByteSize", byte_size)
