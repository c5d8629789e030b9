"""Infers the shapes of each distinct node, and folds it, once."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread
from lowerkit._hooks.onnx_ir import require_known_objects, wrap_in_export

_REPLAYED = """
    FoldConstantsPass._do_inference FoldConstantsPass._prepare_folded_tensor
    FoldConstantsPass.new_initializer FoldConstantsPass.process_node FoldConstantsPass.replace_node
    FoldConstantsPass.visit_node OptimizerState.get_shape_value _process_constant_node
    _propagate_shape_value _record_contributing_values _clear_unused_initializers
"""


def install(host: ModuleType, patch: Patch) -> None:
    require_known_objects()
    from lowerkit.onnx._dynamo import folding

    require_fingerprint(
        host.ir.convenience, ["replace_nodes_and_values"], {"dd1059dcdb": "onnx-ir 1.2"}
    )
    require_fingerprint(
        host, [*_REPLAYED.split(), *folding.EVALUATORS], {"abc2899bb5": "onnxscript 0.7.2"}
    )

    def fold(stock: Stock, folder: Any, model: Any) -> Any:
        if not folding.is_stocks(folder):
            patch.count_fallback("the pass has a custom class or a custom should_fold")
            return stock(folder, model)
        tables = this_thread.scope.table(folding.Tables)  # type: ignore[union-attr]
        run = folding.Folding(folder, model, tables, patch.count_step, patch.count_skipped_step)
        folder.visit_node = run.visit
        try:
            return stock(folder, model)
        finally:
            del folder.visit_node

    def note_constants(stock: Stock, node: Any) -> None:
        if node._op_type == "Constant" and not folding.note_constant(node):
            stock(node)

    wrap_in_export(patch, host.FoldConstantsPass, "call", fold)
    wrap_in_export(patch, host, "_process_constant_node", note_constants)
