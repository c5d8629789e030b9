"""Does the same as `retrace` for the passes that ExecuTorch borrows from torch."""

from types import ModuleType

from torch._export import pass_base

from lowerkit._hooks import retraces
from lowerkit._hooks.contract import Patch, require_fingerprint


def install(_: ModuleType, patch: Patch) -> None:
    base = pass_base._ExportPassBaseDeprecatedDoNotUse
    require_fingerprint(
        pass_base,
        [f"{base.__name__}.{name}" for name in retraces.REPLACED],
        {"b2788d1e13": "torch 2.13", "323852f8a1": "torch 2.14 and 2.15"},
    )
    retraces.serve_passes(pass_base, patch, base, (base.ExportTracer,))
