"""The `onnx` target: both of torch's ONNX exporters."""

import contextvars
import inspect
import io
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from lowerkit.hooks.seams import Patch, SeamError, require_mentions, require_parameters
from lowerkit.onnx import torchscript
from lowerkit.onnx.skeleton import Stubs

Stock = Callable[..., Any]

# The stubs of the TorchScript export that this thread is in, if we are serving it.
_stubs: contextvars.ContextVar[Stubs | None] = contextvars.ContextVar("stubs", default=None)

_INFER_SHAPES = "_jit_pass_onnx_graph_shape_type_inference"
_DEDUPLICATE = "_jit_pass_onnx_deduplicate_initializers"
# These see the serialized model, so another library's version of them needs the real weights.
_MODEL_READERS = ("_add_onnxscript_fn", "_export_file")


def _require_little_endian() -> None:
    if sys.byteorder != "little":
        raise SeamError("ONNX is little-endian, and this machine is not")


def _infer_shapes(stock: Stock, graph: Any, params: Any, *args: Any) -> Any:
    if _stubs.get() is not None:
        params = torchscript.params_for_shape_inference(graph, params)
    return stock(graph, params, *args)


def _deduplicate(stock: Stock, *args: Any) -> Any:
    return stock(*args) if _stubs.get() is None else torchscript.deduplicate(stock, *args)


def _why_stock_must_export(host: ModuleType, destination: object) -> str | None:
    if not isinstance(destination, str | os.PathLike) and not hasattr(destination, "write"):
        return "the destination is neither a path nor a writable object"
    readers = host.onnx_proto_utils
    for name in _MODEL_READERS:
        if getattr(getattr(readers, name), "__globals__", None) is not vars(readers):
            return f"another library has replaced {name}"
    return None


def install_torchscript(host: ModuleType, patch: Patch) -> None:
    _require_little_endian()
    require_parameters(host._export, "model", "args", "f")
    require_mentions(host._export, ["_export_onnx", _DEDUPLICATE, *_MODEL_READERS])
    require_mentions(host._model_to_graph, [_INFER_SHAPES])
    export_code = inspect.unwrap(host._export).__code__

    def encode(stock: Stock, graph: Any, *args: Any, **kwargs: Any) -> Any:
        stubs = _stubs.get()
        # A custom symbolic may encode a graph of its own. Frame 1 is the patch's wrapper.
        if stubs is None or not args or sys._getframe(2).f_code is not export_code:
            return stock(graph, *args, **kwargs)
        with torchscript.stubbed_constants(stubs, graph):
            return stock(graph, torchscript.stub_params(stubs, args[0]), *args[1:], **kwargs)

    def export(stock: Stock, model: Any, args: Any, f: Any, *options: Any, **named: Any) -> Any:
        if reason := _why_stock_must_export(host, f):
            patch.tally.count_fallback(reason)
            return stock(model, args, f, *options, **named)
        # Stock never sees the destination, so whatever happens it cannot leave stubs there.
        stubs, skeleton = Stubs(), io.BytesIO()
        destination = os.fsdecode(f) if isinstance(f, str | os.PathLike) else f
        token = _stubs.set(stubs)
        try:
            outputs = stock(model, args, skeleton, *options, **named)
        finally:
            _stubs.reset(token)
        stubs.write(skeleton.getvalue(), destination)
        if not isinstance(destination, str) and hasattr(destination, "flush"):
            destination.flush()
        patch.tally.count_call()
        return outputs

    patch.wrap(torch._C, _INFER_SHAPES, _infer_shapes)
    patch.wrap(torch._C, _DEDUPLICATE, _deduplicate)
    patch.wrap(torch._C.Graph, "_export_onnx", encode)
    patch.wrap(host, "_export", export)
