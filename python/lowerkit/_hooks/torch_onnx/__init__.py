"""Hooks on torch.onnx and its default exporter."""
