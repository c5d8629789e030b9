"""Spares the default exporter the parsing that it repeats for each export's table of lowerings.

Stock still fills a new table for each export, so nothing is shared that an export can change, and
whatever was registered since the last one is found. Only the facts on each function are kept.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import onnxscript

_signatures: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class _Deferred:
    """Stands for `compute()`, which runs when an attribute that is not `known` is first read."""

    def __init__(self, compute: Callable[[], Any], **known: Any) -> None:
        vars(self).update(known, _compute=functools.cache(compute))

    def __getattr__(self, name: str) -> Any:
        if name == "_compute":  # a copy that is not filled yet
            raise AttributeError(name)
        return getattr(self._compute(), name)


def parsed_source(parse: Callable[[Any], Any], function: Any) -> Any:
    """A traced function's source is parsed only to learn the domain that it was declared in."""
    return _Deferred(lambda: parse(function), domain=function.opset.domain)


def signature(infer: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(function, onnxscript.OnnxFunction | onnxscript.TracedOnnxFunction):
        return infer(function, *args, **kwargs)
    known, key = _signatures.setdefault(function, {}), (args, tuple(kwargs.items()))
    if key not in known:
        # Stock leaves out a function whose signature it cannot infer. That cannot befall one whose
        # signature onnxscript has inferred already, so for those it can wait.
        if isinstance(function, onnxscript.TracedOnnxFunction) and vars(function).get("_signature"):
            return _Deferred(lambda: infer(function, *args, **kwargs))
        known[key] = infer(function, *args, **kwargs)
    return known[key]
