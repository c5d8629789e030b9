"""ONNX: the exporters' fast paths, and our versions of stock's ONNX modules."""
