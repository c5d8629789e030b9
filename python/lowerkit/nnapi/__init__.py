"""Converts TorchScript to NNAPI models, and checks and evaluates them without a device."""

from lowerkit import _extras, _moved

__path__.append(_moved.PATH_ENTRY)
_extras.require("nnapi", "torch")

from lowerkit.nnapi._errors import ConversionError, InvalidModelError, Problem
from lowerkit.nnapi._simulator.device import api_level, check, run
from lowerkit.nnapi.serializer import serialize_model

__all__ = [
    "ConversionError",
    "InvalidModelError",
    "Problem",
    "api_level",
    "check",
    "run",
    "serialize_model",
]
