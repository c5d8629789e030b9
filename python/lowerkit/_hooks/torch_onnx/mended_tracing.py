"""Keeps sizes dynamic, and outputs in their type, while the exporter traces and decomposes."""

import contextvars
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, export_lock, require_parameters, setting

_PREPARE, _MAKE_TABLE = (
    "_prepare_exported_program_for_export",
    "create_onnx_friendly_decomposition_table",
)

_registry: contextvars.ContextVar[Any] = contextvars.ContextVar("registry", default=None)


def install(host: ModuleType, patch: Patch) -> None:
    tables = host._fx_passes._decomp
    require_parameters(getattr(host, _PREPARE), "exported_program", "registry")
    from lowerkit.onnx._fixes import tracing

    def export(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        with export_lock(), tracing.dynamic_kernels(patch.count_fix):
            return stock(*args, **kwargs)

    def prepare(stock: Stock, exported_program: Any, *, registry: Any) -> Any:
        tracing.forget_chosen_kernels()
        with setting(_registry, registry):
            program = stock(exported_program, registry=registry)
        for _ in range(tracing.rename_cast_outputs(program)):
            patch.count_fix("output_type")
        return program

    def make_table(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        table = stock(*args, **kwargs)
        if (registry := _registry.get()) is not None:
            tracing.mend_table(table, registry, patch.count_fix)
        return table

    def translate(stock: Stock, exported_program: Any, **options: Any) -> Any:
        translated = stock(exported_program, **options)
        for _ in range(tracing.declare_frozen_sizes(exported_program, translated.model)):
            patch.count_fix("frozen_size")
        return translated

    patch.wrap(host, "_exported_program_to_onnx_program", translate)
    patch.wrap(host, "export", export)
    patch.wrap(host, _PREPARE, prepare)
    patch.wrap(tables, _MAKE_TABLE, make_table)
