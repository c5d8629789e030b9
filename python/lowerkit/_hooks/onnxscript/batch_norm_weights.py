"""Computes the weights that a batch norm is folded into as they are written."""

import functools
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import (
    Patch,
    Stock,
    require_fingerprint,
    require_parameters,
    this_thread,
)
from lowerkit._hooks.onnx_ir import require_known_objects, wrap_in_export

_REPLACED = """
    _FuseBatchNormBase.rewrite _FuseBatchNormBase._scale_weights
    FuseBatchNormIntoConvTranspose._scale_weights
"""


def install(host: ModuleType, patch: Patch) -> None:
    require_known_objects()
    require_fingerprint(host, _REPLACED.split(), {"a3fd04dcb0": "onnxscript 0.7.2"})
    # A rule holds its bound `rewrite`, so a change to that class would not reach it.
    fusions = {rule._replacement_pattern for rule in host.rules}
    pattern_class: Any = type(host.fuse_batchnorm_into_conv_rule._replacement_pattern)
    require_parameters(pattern_class.get_replacement, "self", "match", exactly=True)

    def replace(stock: Stock, pattern: Any, match: Any) -> Any:
        if pattern not in fusions:
            return stock(pattern, match)
        # Imported late, because `import onnxscript` installs this hook, and needs no torch.
        from lowerkit._weights.computed import Shelf
        from lowerkit.onnx._dynamo import batch_norms

        layer = match.bindings["inbound_out"].producer()
        if not batch_norms.is_worth_deferring(layer.inputs[1].const_value):
            return stock(pattern, match)
        shelf = this_thread.scope.table(Shelf)  # type: ignore[union-attr]
        by_stock = functools.partial(stock, pattern, match)
        replacement, reason = batch_norms.fold(pattern._function.__self__, layer, by_stock, shelf)
        if reason is None:
            patch.count_step()
        else:
            patch.count_skipped_step(reason)
        return replacement

    wrap_in_export(patch, pattern_class, "get_replacement", replace)
