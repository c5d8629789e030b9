"""Runs an export beside its model, or two ONNX files side by side, and says where they part.

The *subject* is what is being checked, and the *reference* is what it should agree with. A *trial*
runs both on one set of inputs.
"""
