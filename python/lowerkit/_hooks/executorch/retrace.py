"""Makes each pass's retrace cheap: a node keeps its result while its call stays the same."""

from types import ModuleType
from typing import Any

from torch._subclasses.fake_tensor import FakeTensor

from lowerkit._hooks import retraces
from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, this_thread


def _skipping_static(stock: Stock) -> Stock:
    def snapshot(value: Any) -> Any:
        is_static = type(value) is FakeTensor and not value._has_symbolic_sizes_strides
        return None if is_static and this_thread.scope is not None else stock(value)

    return snapshot


def install(host: ModuleType, patch: Patch) -> None:
    replaced = [f"_ExportPassBase.{name}" for name in retraces.REPLACED]
    require_fingerprint(
        host,
        [*replaced, "ExportPass.ExportTracer.create_arg", "_leaf_symbolic_snapshot"],
        {
            "f1d1a2dbd3": "executorch 1.4",
            "c88b93e6c1": "executorch 1.5",
            "913b3e9921": "executorch 1.6",
        },
    )
    base = host._ExportPassBase
    tracers = base.ExportTracer, host.ExportPass.ExportTracer
    retraces.serve_passes(host, patch, base, tracers)
    patch.layer(host, "_extract_symbolic_snapshot", _skipping_static)
