"""Hooks on onnxruntime's Python tools."""
