"""Streams the weights of a `dynamo=False` export, and runs it inside the export scope."""

import inspect
import os
from types import ModuleType
from typing import Any

import torch

from lowerkit._frames import as_if_direct
from lowerkit._hooks.contract import (
    Patch,
    Stock,
    export_lock,
    export_scope,
    is_called_from,
    require_little_endian,
    require_mentions,
    require_parameters,
    setting,
)
from lowerkit.onnx._file.skeleton import Stubs
from lowerkit.onnx._torchscript import batch_norms, weight_steps

# These see the serialized model, so another library's version of them needs the real weights.
_MODEL_READERS = ("_add_onnxscript_fn", "_export_file")


def _why_stock_must_export(host: ModuleType, destination: object) -> str | None:
    if not isinstance(destination, str | os.PathLike) and not hasattr(destination, "write"):
        return "the destination is neither a path nor a writable object"
    readers = host.onnx_proto_utils
    for name in _MODEL_READERS:
        if getattr(getattr(readers, name), "__globals__", None) is not vars(readers):
            return f"another library has replaced {name}"
    return None


def install(host: ModuleType, patch: Patch) -> None:
    require_little_endian()
    require_parameters(host._export, "model", "args", "f")
    require_mentions(host._export, ["_export_onnx", *_MODEL_READERS])
    export_code = inspect.unwrap(host._export).__code__

    def encode(stock: Stock, graph: Any, *args: Any, **kwargs: Any) -> Any:
        stock, export = as_if_direct(stock), weight_steps.this_export.get()
        # A custom symbolic may encode a graph of its own.
        if export is None or not args or not is_called_from(export_code):
            return stock(graph, *args, **kwargs)
        with weight_steps.stubbed_constants(export.stubs, graph):
            return stock(graph, weight_steps.stub_params(export, args[0]), *args[1:], **kwargs)

    def export(stock: Stock, model: Any, args: Any, f: Any, *options: Any, **named: Any) -> Any:
        stock = as_if_direct(stock)
        if reason := _why_stock_must_export(host, f):
            patch.count_fallback(reason)
            with export_lock(), export_scope():
                return stock(model, args, f, *options, **named)
        # Stock never sees the destination, so whatever happens it cannot leave stubs there.
        stubs = Stubs()
        filler = weight_steps.Filler(
            stubs, os.fsdecode(f) if isinstance(f, str | os.PathLike) else f
        )
        ours = weight_steps.Export(stubs, batch_norms.Folds())
        with export_lock(), export_scope(), setting(weight_steps.this_export, ours):
            outputs = stock(model, args, filler, *options, **named)
        patch.count_call()
        return outputs

    patch.wrap(torch._C.Graph, "_export_onnx", encode)
    patch.wrap(host, "_export", export)
