"""The Python side of the opset-13 rules, whose tables are in csrc/opset."""
