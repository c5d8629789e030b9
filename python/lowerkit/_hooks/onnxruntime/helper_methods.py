"""Gives onnxruntime's DynamoOnnxHelper our edits, and the methods that only ours has.

The class stays and its methods change, which also reaches subclasses and earlier imports of it.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import (
    Patch,
    UnknownHostError,
    attribute,
    require_fingerprint,
    require_mentions,
)
from lowerkit.onnx._editor.model_view import ModelView
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper

_ADDED = ("load", "save", "load_weights", "convert_precision", "keep_outputs")
_FINGERPRINTS = {"f302914119": "onnxruntime 1.18 to 1.20", "98dba232ae": "onnxruntime 1.21 to 1.32"}


def _parameters(function: Callable[..., Any]) -> list[tuple[str, object]]:
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]


def _counted(patch: Patch, name: str) -> object:
    ours = getattr(DynamoOnnxHelper, name)

    @functools.wraps(ours)
    def serve(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs)
        patch.count_call()
        return result

    is_static = isinstance(vars(DynamoOnnxHelper)[name], staticmethod)
    return staticmethod(serve) if is_static else serve


def install(host: ModuleType, patch: Patch) -> None:
    stock, onnx_model = host.DynamoOnnxHelper, host.OnnxModel
    require_mentions(stock.__init__, ["OnnxModel", "model"])
    public = [name for name in vars(DynamoOnnxHelper) if not name.startswith("_")]
    for name in [n for n in public if n in vars(stock)]:
        if name in _ADDED:
            raise UnknownHostError(f"DynamoOnnxHelper has a {name} of its own")
        if _parameters(getattr(stock, name)) != _parameters(getattr(DynamoOnnxHelper, name)):
            raise UnknownHostError(f"DynamoOnnxHelper.{name} takes other parameters than expected")
        patch.put(attribute(stock, name), _counted(patch, name))
    require_fingerprint(host, ["DynamoOnnxHelper"], _FINGERPRINTS)
    for name in _ADDED:
        patch.put(attribute(stock, name), vars(DynamoOnnxHelper)[name])

    def initialize(original: Callable[..., None], helper: Any, *args: Any, **kwargs: Any) -> None:
        original(helper, *args, **kwargs)
        helper.model = ModelView(helper.model.model)
        helper.model.become(onnx_model)

    patch.wrap(stock, "__init__", initialize)
