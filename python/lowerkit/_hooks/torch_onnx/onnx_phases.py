"""Marks the phases of the default exporter, for `--timings` and the status line."""

from types import ModuleType

from lowerkit._hooks.contract import Patch, host_warnings
from lowerkit._hooks.contract.entry_points import mark_phase


def install(host: ModuleType, patch: Patch) -> None:
    core, program = host._core, host._onnx_program.ONNXProgram
    host_warnings.keep_places(patch, host)
    mark_phase(patch, host, "export_compat", "torch.onnx.export")
    mark_phase(patch, host._registration.ONNXRegistry, "from_torchlib", "operator table")
    mark_phase(patch, core._fx_passes, "insert_type_promotion_nodes", "type promotion")
    mark_phase(patch, core, "_exported_program_to_onnx_program", "translation")
    mark_phase(patch, program, "optimize", "optimize")
    mark_phase(patch, program, "save", "save")
