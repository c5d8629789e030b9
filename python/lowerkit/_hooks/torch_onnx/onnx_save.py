"""Streams the weights in `ONNXProgram.save`, embedded or external."""

import os
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import (
    Patch,
    Stock,
    require_little_endian,
    require_mentions,
    require_parameters,
)
from lowerkit.errors import ModelTooLargeError


def install(host: ModuleType, patch: Patch) -> None:
    require_little_endian()
    require_parameters(host.ONNXProgram.save, "self", "destination")
    require_mentions(
        host.ONNXProgram.save,
        ["_count_initializer_size", "_LARGE_MODEL_THRESHOLD", "save_model_with_external_data"],
    )

    def save(stock: Stock, self: Any, destination: Any, **options: Any) -> None:
        # Imported late, because this hook is installed by `import torch.onnx`, which needs no onnx.
        from lowerkit.onnx._dynamo import program

        with_weights = options.get("include_initializers", True)
        contents = program.Contents(self.model, with_main_weights=with_weights)
        if reason := program.why_stock_must_save(contents, destination):
            patch.count_fallback(reason)
            program.save_by_stock(contents, lambda to: stock(self, to, **options), destination)
            return
        is_path = isinstance(destination, str | os.PathLike)
        needs_size = with_weights and not (is_path and options.get("external_data"))
        size = host._count_initializer_size(self.model.graph) if needs_size else 0
        is_large = size > host._LARGE_MODEL_THRESHOLD
        has_data_file = is_large or options.get("external_data")
        if is_path:
            destination = os.fsdecode(destination)
        elif is_large:
            raise ModelTooLargeError(
                f"the weights take {size:,} bytes, too many for a file-like object; "
                "give a file path, so that they can go to a data file beside it"
            )
        elif has_data_file:
            raise TypeError(
                "a file-like object has no data file: give a path, or external_data=False"
            )
        (program.save_with_data_file if has_data_file else program.save_embedded)(
            contents, lambda outline: stock(self, outline, **options), destination
        )
        patch.count_call()

    patch.wrap(host.ONNXProgram, "save", save)
