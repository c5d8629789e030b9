"""Gives our edits to the copy of DynamoOnnxHelper that onnxruntime's own tools import.

They put their folder on `sys.path`, so Python loads the module a second time under a short name.
"""

from lowerkit._hooks.onnxruntime.helper_methods import install

__all__ = ["install"]
