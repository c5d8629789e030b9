"""ExecuTorch's Arm backend: constants on their way into a TOSA flatbuffer."""

from lowerkit import _extras, _moved

__path__.append(_moved.PATH_ENTRY)
_extras.require("arm", "torch", "executorch", "tosa_serializer")
