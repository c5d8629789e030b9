"""Fast forms of onnx's own functions that load, save, check and infer a model.

Each still calls stock's function, and hands it a skeleton in place of the model.
"""
