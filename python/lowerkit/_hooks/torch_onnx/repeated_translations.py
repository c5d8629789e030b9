"""Translates each distinct call once, and gives a repeat copies of its nodes."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import (
    Patch,
    Stock,
    require_fingerprint,
    require_mentions,
    require_parameters,
    this_thread,
)
from lowerkit._hooks.onnx_ir import require_known_objects, wrap_in_export


def install(host: ModuleType, patch: Patch) -> None:
    require_known_objects()
    require_parameters(host._dispatching.dispatch, "node", "registry", exactly=True)
    require_mentions(
        host._handle_call_function_node_with_lowering,
        ["dispatch", "OpRecorder", "current_tracer", "functions", "nodes"],
    )
    require_fingerprint(
        host,
        [
            "_building._get_or_create_constant",
            "_building.OpRecorder.__init__",
            "_tensors.SymbolicTensor.__init__",
        ],
        {"98f069c485": "torch 2.13 to 2.16"},
    )
    from lowerkit.onnx._dynamo import translations

    def make_table() -> translations.Translations:
        return translations.Translations(host, patch.count_step, patch.count_skipped_step)

    def dispatch(stock: Stock, node: Any, registry: Any) -> Any:
        lowering, message = stock(node, registry)
        if lowering is not None:
            lowering = this_thread.scope[make_table].stand_in(lowering)  # type: ignore[index]
        return lowering, message

    wrap_in_export(patch, host._dispatching, "dispatch", dispatch)
