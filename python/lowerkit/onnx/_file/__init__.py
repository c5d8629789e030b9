"""The ONNX file format, which both exporters and the editor write."""
