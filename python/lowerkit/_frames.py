"""Calls a host's function so that its warnings name the host's caller, and not a file of ours.

A warning is filed under the frame that made a call, and filters go by that frame's module. One that
is raised in C++ has no `stacklevel` to correct, so the call is made from a *stand-in*: a frame with
the file, line and globals of the real caller.
"""

import dis
import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

PACKAGE = os.path.dirname(__file__) + os.sep
STAND_IN = "<lowerkit>"

# On one line, so that it can be moved to any other.
_FORWARD = (lambda function, /, *args, **kwargs: function(*args, **kwargs)).__code__


@functools.lru_cache(maxsize=256)
def _code_at(filename: str, line: int) -> CodeType:
    return _FORWARD.replace(co_filename=filename, co_firstlineno=line, co_name=STAND_IN)


def as_if_direct(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Stock's function, called from where the call that a hook is serving was made."""
    frame: FrameType = sys._getframe(1)
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_back is not None:
        frame = frame.f_back
    code = _code_at(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)
    return functools.partial(FunctionType(code, frame.f_globals), stock)


def caller_in(function: Callable[..., Any], callee: str) -> Callable[..., Any]:
    """A `call(f, *args)` that seems to be on the line where stock's function calls `callee`."""
    function = inspect.unwrap(function)
    steps = (each for each in dis.get_instructions(function) if each.argval == callee)
    line = next((each.positions.lineno for each in steps if each.positions), None)
    code = _code_at(function.__code__.co_filename, line or function.__code__.co_firstlineno)
    return FunctionType(code, function.__globals__)
