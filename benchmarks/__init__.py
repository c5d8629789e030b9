"""lowerkit beside its baselines. Each module in SUITES has a `main` that prints its tables."""

SUITES = (
    "first_export",
    "lowering",
    "checking",
    "tracing_loops",
    "startup",
    "kernels",
    "torchscript",
    "default_exporter",
    "weights",
    "large_models",
    "opset13",
    "onnx_io",
    "onnx_edit",
    "precision",
    "arm",
    "nnapi",
    "map",
)
