"""Our versions of torch's control-flow operators."""

from lowerkit import _extras, _moved

__path__.append(_moved.PATH_ENTRY)
_extras.require("map", "torch")
