"""Runs the default exporter inside the export scope, and streams an export to a BytesIO."""

import inspect
import io
import re
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import (
    Patch,
    Stock,
    export_lock,
    export_scope,
    host_warnings,
    require_little_endian,
    require_parameters,
)


def install(host: ModuleType, patch: Patch) -> None:
    require_little_endian()
    require_parameters(host.export_compat, "model", "args", "f")
    # Releases that treat a BytesIO specially fill it themselves, not through ONNXProgram.save.
    code = inspect.unwrap(host.export_compat).__code__
    writes_to_memory = "BytesIO" in code.co_names
    # Stock never sees the BytesIO, so we raise its warning. Users' filters match the very words.
    deprecations = [text for text in code.co_consts[1:] if re.search("BytesIO.*deprec", str(text))]
    host_warnings.keep_places(patch, host)

    def export(stock: Stock, model: Any, args: Any, f: Any = None, **options: Any) -> Any:
        from lowerkit.onnx._dynamo import program

        is_ours = writes_to_memory and isinstance(f, io.BytesIO)
        if is_ours and options.get("fallback"):  # an option of torch 2.9
            patch.count_fallback("with fallback=True, either exporter may fill the BytesIO")
            is_ours = False
        with export_lock(), export_scope():
            exported = stock(model, args, None if is_ours else f, **options)
        if is_ours:
            for text in deprecations:
                host_warnings.warn(text, DeprecationWarning)
            with export_scope():
                program.save_embedded(
                    program.Contents(exported.model),
                    lambda outline: outline.write(exported.model_proto.SerializeToString()),
                    f,
                )
        # An export that ends in a save is one call for the target, and the save has counted it.
        (patch.count_call if is_ours or f is None else patch.count_step)()
        return exported

    patch.wrap(host, "export_compat", export)
