"""The table of hooks and targets. Only hooks and `_weights/resizes.py` assign into a host.

A hook is one file. The file's name is the hook's name, and the first line of its docstring is the
description that users see. It defines `install(host, patch)`; see `contract`.
"""

from typing import NamedTuple


class Hook(NamedTuple):
    path: str  # of its file, below this package
    host: str  # the module whose import installs it
    targets: str  # those that turn it on. The first owns it, and counts its calls as its own
    since: str = ""  # as "torch 2.13, onnx-ir 1.2". With an older one it stays off, and is quiet

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def owner(self) -> str:
        return self.targets.partition(" ")[0]


class Target(NamedTuple):
    covers: str
    includes: tuple[str, ...] = ()  # other targets, whose hooks it also turns on
    needs_naming: bool = False  # `patch()` without names leaves it off


TARGETS = {
    "onnx": Target("both ONNX exporters, and saving", ("export",)),
    "onnx_fixes": Target("right models from the default ONNX exporter"),
    "onnx_io": Target("onnx's own load, save, checker and shape inference"),
    "opset13": Target("operators of the dynamo=False exporter"),
    "onnx_helper": Target("onnxruntime's DynamoOnnxHelper"),
    "executorch": Target("ExecuTorch's lowering for any backend, and XNNPACK", ("export",)),
    "arm": Target("ExecuTorch's Arm backend and TOSA", ("executorch",)),
    "nnapi": Target("conversion to NNAPI"),
    "map": Target("torch's map operator"),
    "export": Target("torch.export and run_decompositions"),
    "exact_attention": Target(
        "zeros for a query that may see no key, if named", ("onnx_fixes",), True
    ),
}
# Stands where a target does, for the hooks of `--verify` and `--check`. Scripts cannot name it.
WATCHING = "--verify"

_DEFAULT = "torch.onnx._internal.exporter"
_SCRIPT = "torch.onnx._internal.torchscript_exporter"
_FX_PASSES = "torch.onnx._internal.fx.passes"
_FOLDER = "onnxscript.optimizer._constant_folding"
_CONVERTER = "onnxscript.version_converter._version_converter"
_NORM_RULES = "onnxscript.rewriter.rules.common._fuse_batchnorm"
_IR_PASSES = "onnx_ir.passes.common"
_IR = "onnx-ir 1.2"
_MENDED = f"torch 2.13, onnxscript 0.7.2, {_IR}"
_EXIR = "executorch.exir"
_STEPS = f"{_EXIR}.program._program"
_LOWERING = "torch 2.13, executorch 1.4"
_GROUPS = f"{_EXIR}.backend.canonical_partitioners.group_partitioner"
_QUANTIZING = "torch.ao.quantization.fx._decomposed"
_PT2E = "torchao.quantization.pt2e.quantize_pt2e"
_XNNPACK = "executorch.backends.xnnpack"
_ARM = "executorch.backends.arm"
_ORT = "onnxruntime.transformers"

HOOKS = [
    Hook("torch_export.capture_scope", "torch.export._trace", "export"),
    Hook("torch_export.decomposition_scope", "torch.export.exported_program", "export"),
    Hook("torch_export.call_stacks", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.sizes", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.renamed_symbols", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.fake_results", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.trial_tensors", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.replay", "torch.export.exported_program", "export", since="torch 2.13"),
    Hook("torch_export.size_nodes", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.snapshots", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.plain_calls", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.lazy_code", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.node_sources", "torch.export._trace", "export", since="torch 2.13"),
    Hook(
        "torch_export.signature_maps", "torch.export.graph_signature", "export", since="torch 2.13"
    ),
    Hook("torch_export.unbacked_search", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.kernel_tables", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.quantized_calls", _QUANTIZING, "export", since="torch 2.13"),
    Hook("torch_export.wrapped_inputs", "torch.export._trace", "export", since="torch 2.13"),
    Hook("torch_export.operator_scan", "torch._export.utils", "export"),
    Hook("torch_onnx.onnx_export", f"{_DEFAULT}._compat", "onnx"),
    Hook("torch_onnx.onnx_phases", f"{_DEFAULT}._compat", "onnx"),
    Hook("torch_onnx.onnx_save", f"{_DEFAULT}._onnx_program", "onnx"),
    Hook("torch_onnx.lowering_table", f"{_DEFAULT}._core", "onnx"),
    Hook("torch_onnx.body_versions", f"{_DEFAULT}._torchlib.ops.hop", "onnx map onnx_fixes"),
    Hook("torch_onnx.program_scope", f"{_DEFAULT}._onnx_program", "onnx"),
    Hook("torch_onnx.type_promotion", f"{_FX_PASSES}.type_promotion", "onnx", "torch 2.13"),
    Hook("torch_onnx.repeated_translations", f"{_DEFAULT}._core", "onnx", f"torch 2.13, {_IR}"),
    Hook("torch_onnx.node_metadata", f"{_DEFAULT}._core", "onnx", "torch 2.13"),
    Hook("onnxscript.rule_filter", "onnxscript.rewriter._rewrite_rule", "onnx"),
    Hook("onnxscript.repeated_folds", _FOLDER, "onnx", f"onnxscript 0.7.2, {_IR}"),
    Hook("onnxscript.batch_norm_weights", _NORM_RULES, "onnx", f"onnxscript 0.7.2, {_IR}"),
    Hook("onnxscript.opset_conversion", _CONVERTER, "onnx", f"onnxscript 0.7.2, {_IR}"),
    Hook("onnx_ir.operator_signatures", "onnx_ir", "onnx", _IR),
    Hook("onnx_ir.graph_bytes", "onnx_ir", "onnx", _IR),
    Hook("onnx_ir.unused_nodes", f"{_IR_PASSES}.unused_removal", "onnx", _IR),
    Hook("torch_onnx.mended_tracing", f"{_DEFAULT}._core", "onnx_fixes", _MENDED),
    Hook("torch_onnx.mended_lowerings", f"{_DEFAULT}._core", "onnx_fixes", _MENDED),
    Hook("torch_onnx.masked_rows", f"{_DEFAULT}._core", "exact_attention", _MENDED),
    Hook("onnxscript.sound_rewrites", "onnxscript.rewriter._rewrite_rule", "onnx_fixes", _MENDED),
    Hook("onnxscript.sound_folds", _FOLDER, "onnx_fixes", _MENDED),
    Hook(
        "onnx_ir.separate_draws",
        f"{_IR_PASSES}.common_subexpression_elimination",
        "onnx_fixes",
        _MENDED,
    ),
    Hook("torchscript.torchscript_export", f"{_SCRIPT}.utils", "onnx"),
    Hook("torchscript.torchscript_phases", f"{_SCRIPT}.utils", "onnx"),
    Hook("torchscript.torchscript_inference", f"{_SCRIPT}.utils", "onnx"),
    Hook("torchscript.torchscript_equal_weights", f"{_SCRIPT}.utils", "onnx"),
    Hook("torchscript.torchscript_batch_norms", f"{_SCRIPT}.utils", "onnx"),
    Hook("torchscript.torchscript_activations", f"{_SCRIPT}.utils", "onnx", "torch 2.13"),
    Hook("torchscript.torchscript_stacks", f"{_SCRIPT}.utils", f"onnx opset13 {WATCHING}"),
    Hook("torchscript.opset13_rules", "torch.onnx", "opset13"),
    Hook("torchscript.opset13_vector_norm", "torch.onnx", "opset13"),
    Hook("torchscript.opset13_lost_sizes", "torch.onnx", "opset13"),
    Hook("torchscript.opset13_batch_statistics", "torch.onnx", "opset13"),
    Hook("torchscript.opset13_squeeze", "torch.onnx", "opset13"),
    Hook("torchscript.opset13_nodes", "torch.onnx", "opset13"),
    Hook("torchscript.opset13_look_up", "torch.onnx", "opset13"),
    Hook("torchscript.opset13_signatures", "torch.onnx", "opset13"),
    Hook("torchscript.opset13_value_names", "torch.onnx", "opset13"),
    Hook("torchscript.opset13_constant_lists", "torch.onnx", "opset13"),
    Hook("torchscript.opset13_lint", "torch.onnx", "opset13"),
    Hook("onnx_io.model_load", "onnx", "onnx_io"),
    Hook("onnx_io.model_save", "onnx", "onnx_io"),
    Hook("onnx_io.model_check", "onnx", "onnx_io"),
    Hook("onnx_io.model_shapes", "onnx", "onnx_io"),
    Hook("onnx_io.model_size", "onnx", "onnx_io"),
    Hook("onnxruntime.helper_methods", f"{_ORT}.dynamo_onnx_helper", "onnx_helper"),
    Hook("onnxruntime.helper_by_short_name", "dynamo_onnx_helper", "onnx_helper"),
    Hook("executorch.executorch_scope", _STEPS, "executorch"),
    Hook("executorch.quantization_scope", _PT2E, "executorch", "torch 2.13"),
    Hook("executorch.retrace", f"{_EXIR}.pass_base", "executorch", _LOWERING),
    Hook("executorch.torch_retrace", _STEPS, "executorch", _LOWERING),
    Hook("executorch.graph_nodes", _STEPS, "executorch", _LOWERING),
    Hook("executorch.debug_text", _STEPS, "executorch", _LOWERING),
    Hook("executorch.delegate_results", _STEPS, "executorch", _LOWERING),
    Hook(
        "executorch.verified_calls", f"{_EXIR}.verification.arg_validator", "executorch", _LOWERING
    ),
    Hook("executorch.xnnpack_patterns", f"{_XNNPACK}._passes", "executorch", _LOWERING),
    Hook("executorch.pass_times", f"{_EXIR}.pass_base", "executorch", "executorch 1.4"),
    Hook("executorch.arm_pass_times", f"{_ARM}._passes.arm_pass", "executorch", "executorch 1.4"),
    Hook("executorch.field_types", f"{_EXIR}._serialize._dataclass", "executorch"),
    Hook("executorch.capability_partitions", _STEPS, "executorch", _LOWERING),
    Hook("executorch.grouped_partitions", _GROUPS, "executorch", _LOWERING),
    Hook("executorch.sorted_graphs", f"{_EXIR}.lowered_backend_module", "executorch", _LOWERING),
    Hook("executorch.lazy_weights", _STEPS, "executorch", _LOWERING),
    Hook(
        "executorch.xnnpack_weights", f"{_XNNPACK}.operators.node_visitor", "executorch", _LOWERING
    ),
    Hook("executorch.pte_files", _STEPS, "executorch", _LOWERING),
    Hook("executorch.arm_nodes", f"{_ARM}.process_node", "arm"),
    Hook("executorch.arm_constant_folding", f"{_ARM}._passes.fuse_constant_ops_pass", "arm"),
    Hook("executorch.arm_conv_folding", f"{_ARM}._passes.rewrite_conv_pass", "arm"),
    Hook("executorch.arm_equal_weights", f"{_ARM}._passes.fuse_equal_placeholders_pass", "arm"),
    Hook("executorch.arm_rounding", f"{_ARM}._passes.decompose_round_pass", "arm"),
    Hook("nnapi.nnapi_serialize", "torch.backends._nnapi.serializer", "nnapi"),
    Hook("nnapi.nnapi_convert", "torch.backends._nnapi.prepare", "nnapi"),
    Hook("higher_order_ops.map_loop", "torch", "map"),
    Hook("higher_order_ops.map_to_onnx", f"{_DEFAULT}._registration", "map"),
    Hook("torch_export.watch_programs", "torch.export", WATCHING),
    Hook("torch_onnx.watch_onnx", "torch.onnx", WATCHING),
    Hook("executorch.watch_lowering", _STEPS, WATCHING),
    Hook("executorch.watch_tosa", f"{_ARM}.tosa.backend", WATCHING),
    Hook("nnapi.watch_nnapi_serialize", "torch.backends._nnapi.serializer", WATCHING),
    Hook("nnapi.watch_nnapi_convert", "torch.backends._nnapi.prepare", WATCHING),
]


def with_included(target: str) -> list[str]:
    included = TARGETS[target].includes if target in TARGETS else ()
    return [target, *(name for other in included for name in with_included(other))]


def hooks_of(target: str) -> list[Hook]:
    """The target's own hooks and shared ones, and then those of the targets that it includes."""
    return [hook for x in with_included(target) for hook in HOOKS if x in hook.targets.split()]
