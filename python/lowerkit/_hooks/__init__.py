"""The only code that assigns into a host. There is one file for each target."""

from typing import NamedTuple


class Hook(NamedTuple):
    """Once the module `host` is imported, `installer` in the target's file gets it and a Patch."""

    host: str
    installer: str


_BODY_VERSIONS = Hook("torch.onnx._internal.exporter._torchlib.ops.hop", "install_body_versions")

TARGETS: dict[str, tuple[Hook, ...]] = {
    "onnx": (
        Hook("torch.onnx._internal.torchscript_exporter.utils", "install_torchscript"),
        Hook("torch.onnx._internal.exporter._onnx_program", "install_save"),
        Hook("torch.onnx._internal.exporter._compat", "install_export"),
        Hook("torch.onnx._internal.exporter._core", "install_lowerings"),
        Hook("torch.onnx._internal.exporter._capture_strategies", "install_call_stacks"),
        Hook("onnxscript.rewriter._rewrite_rule", "install_rule_filter"),
        Hook("torch.onnx._internal.exporter._decomp", "install_operator_scan"),
        _BODY_VERSIONS,
    ),
    "opset13": (Hook("torch.onnx", "install"),),
    # onnxruntime also puts its own folder on sys.path, and imports the module from there.
    "onnx_helper": (
        Hook("onnxruntime.transformers.dynamo_onnx_helper", "install"),
        Hook("dynamo_onnx_helper", "install"),
    ),
    "arm": (
        Hook("executorch.backends.arm.process_node", "install_nodes"),
        Hook("executorch.backends.arm._passes.fuse_constant_ops_pass", "install_folding"),
        Hook("executorch.backends.arm._passes.rewrite_conv_pass", "install_conv_folding"),
        Hook("executorch.backends.arm._passes.fuse_equal_placeholders_pass", "install_merging"),
        Hook("executorch.backends.arm.tosa.specification", "install_operator_scan"),
    ),
    "nnapi": (
        Hook("torch.backends._nnapi.serializer", "install_serializer"),
        Hook("torch.backends._nnapi.prepare", "install_prepare"),
    ),
    "map": (
        Hook("torch", "install_loop"),
        Hook("torch.onnx._internal.exporter._registration", "install_onnx"),
        _BODY_VERSIONS,
    ),
}
