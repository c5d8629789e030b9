"""Hooks on onnxscript and onnx-ir, which the default exporter builds its model with."""
