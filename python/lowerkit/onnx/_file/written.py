"""Tells `lowerkit run` of each ONNX file that is written. It must not import NumPy or onnx."""

from collections.abc import Callable

listeners: list[Callable[[str], object]] = []
