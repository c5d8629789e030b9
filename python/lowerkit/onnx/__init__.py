"""ONNX: the exporters' fast paths, and our versions of stock's ONNX modules."""

from lowerkit import _moved

__path__.append(_moved.PATH_ENTRY)
