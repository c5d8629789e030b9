"""Hooks on onnxscript, which lowers operators for the default exporter, and optimizes its model."""
