"""Marks the phases of a `dynamo=False` export, for `--timings` and the status line."""

from types import ModuleType

from lowerkit._hooks.contract import Patch
from lowerkit._hooks.contract.entry_points import mark_phase

_PHASES = {
    "_export": "torch.onnx.export(dynamo=False)",
    "_create_jit_graph": "tracing",
    "_optimize_graph": "translation",
}


def install(host: ModuleType, patch: Patch) -> None:
    for name, label in _PHASES.items():
        mark_phase(patch, host, name, label, direct=True)
