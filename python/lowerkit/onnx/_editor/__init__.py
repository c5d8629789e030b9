"""Edits an ONNX model while its weights stay on disk."""
