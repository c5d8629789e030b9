"""The `onnx` target: both of torch's ONNX exporters."""

import contextvars
import functools
import inspect
import io
import os
import sys
import warnings
from types import ModuleType
from typing import Any

import torch

from lowerkit._collector import full_collections_put_off
from lowerkit._hooks.body_versions import install_body_versions as install_body_versions
from lowerkit._hooks.operator_scan import install_operator_scan as install_operator_scan
from lowerkit._hooks.seams import (
    Patch,
    SeamError,
    Stock,
    export_lock,
    require_little_endian,
    require_mentions,
    require_parameters,
    setting,
)
from lowerkit._tracing import call_stacks
from lowerkit.errors import ModelTooLargeError
from lowerkit.onnx._file.skeleton import Stubs
from lowerkit.onnx._torchscript import weight_steps

# In an export by the default exporter, the first operator of each rewrite rule met so far.
_first_operators: contextvars.ContextVar[dict[Any, str | None] | None] = contextvars.ContextVar(
    "first_operators", default=None
)

# In an export by the default exporter, the stack frames met so far.
_frames: contextvars.ContextVar[call_stacks.KnownFrames | None] = contextvars.ContextVar(
    "frames", default=None
)

# The stubs of the TorchScript export that this thread is in, if we are serving it.
_stubs: contextvars.ContextVar[Stubs | None] = contextvars.ContextVar("stubs", default=None)

# Whether this thread is inside ONNXRegistry.from_torchlib.
_fills_table = contextvars.ContextVar("fills_table", default=False)

_INFER_SHAPES = "_jit_pass_onnx_graph_shape_type_inference"
_DEDUPLICATE = "_jit_pass_onnx_deduplicate_initializers"
# These see the serialized model, so another library's version of them needs the real weights.
_MODEL_READERS = ("_add_onnxscript_fn", "_export_file")


def _infer_shapes(stock: Stock, graph: Any, params: Any, *args: Any) -> Any:
    if _stubs.get() is not None:
        params = weight_steps.params_for_shape_inference(graph, params)
    return stock(graph, params, *args)


def _deduplicate(stock: Stock, *args: Any) -> Any:
    return stock(*args) if _stubs.get() is None else weight_steps.deduplicate(stock, *args)


def _why_stock_must_export(host: ModuleType, destination: object) -> str | None:
    if not isinstance(destination, str | os.PathLike) and not hasattr(destination, "write"):
        return "the destination is neither a path nor a writable object"
    readers = host.onnx_proto_utils
    for name in _MODEL_READERS:
        if getattr(getattr(readers, name), "__globals__", None) is not vars(readers):
            return f"another library has replaced {name}"
    return None


def install_torchscript(host: ModuleType, patch: Patch) -> None:
    require_little_endian()
    require_parameters(host._export, "model", "args", "f")
    require_mentions(host._export, ["_export_onnx", _DEDUPLICATE, *_MODEL_READERS])
    require_mentions(host._model_to_graph, [_INFER_SHAPES])
    export_code = inspect.unwrap(host._export).__code__

    def encode(stock: Stock, graph: Any, *args: Any, **kwargs: Any) -> Any:
        stubs = _stubs.get()
        # A custom symbolic may encode a graph of its own. Frame 1 is the patch's wrapper.
        if stubs is None or not args or sys._getframe(2).f_code is not export_code:
            return stock(graph, *args, **kwargs)
        with weight_steps.stubbed_constants(stubs, graph):
            return stock(graph, weight_steps.stub_params(stubs, args[0]), *args[1:], **kwargs)

    def export(stock: Stock, model: Any, args: Any, f: Any, *options: Any, **named: Any) -> Any:
        if reason := _why_stock_must_export(host, f):
            patch.tally.count_fallback(reason)
            with export_lock():
                return stock(model, args, f, *options, **named)
        # Stock never sees the destination, so whatever happens it cannot leave stubs there.
        stubs = Stubs()
        filler = weight_steps.Filler(
            stubs, os.fsdecode(f) if isinstance(f, str | os.PathLike) else f
        )
        with export_lock(), setting(_stubs, stubs):
            outputs = stock(model, args, filler, *options, **named)
        patch.tally.count_call()
        return outputs

    patch.wrap(torch._C, _INFER_SHAPES, _infer_shapes)
    patch.wrap(torch._C, _DEDUPLICATE, _deduplicate)
    patch.wrap(torch._C.Graph, "_export_onnx", encode)
    patch.wrap(host, "_export", export)


def install_save(host: ModuleType, patch: Patch) -> None:
    require_little_endian()
    require_parameters(host.ONNXProgram.save, "self", "destination")
    require_mentions(
        host.ONNXProgram.save,
        ["_count_initializer_size", "_LARGE_MODEL_THRESHOLD", "save_model_with_external_data"],
    )

    def save(stock: Stock, self: Any, destination: Any, **options: Any) -> None:
        # `import torch.onnx` brings us here, and must not need onnx.
        from lowerkit.onnx._dynamo import program

        with_weights = options.get("include_initializers", True)
        contents = program.Contents(self.model, with_main_weights=with_weights)
        if reason := program.why_stock_must_save(contents, destination):
            patch.tally.count_fallback(reason)
            stock(self, destination, **options)
            return
        size = host._count_initializer_size(self.model.graph) if with_weights else 0
        is_large = size > host._LARGE_MODEL_THRESHOLD
        has_data_file = is_large or options.get("external_data")
        if isinstance(destination, str | os.PathLike):
            destination = os.fsdecode(destination)
        elif is_large:
            raise ModelTooLargeError(
                f"the weights take {size:,} bytes, too many for a file-like object; "
                "give a file path, so that they can go to a data file beside it"
            )
        elif has_data_file:
            raise TypeError(
                "a file-like object has no data file: give a path, or external_data=False"
            )
        (program.save_with_data_file if has_data_file else program.save_embedded)(
            contents, lambda outline: stock(self, outline, **options), destination
        )
        patch.tally.count_call()

    patch.wrap(host.ONNXProgram, "save", save)


def install_export(host: ModuleType, patch: Patch) -> None:
    require_little_endian()
    require_parameters(host.export_compat, "model", "args", "f")
    # Where stock makes a case of a BytesIO, it does not go through ONNXProgram.save.
    writes_to_memory = "BytesIO" in inspect.unwrap(host.export_compat).__code__.co_names

    def export(stock: Stock, model: Any, args: Any, f: Any = None, **options: Any) -> Any:
        from lowerkit.onnx._dynamo import program

        is_ours = writes_to_memory and isinstance(f, io.BytesIO)
        if is_ours and options.get("fallback"):  # an option of torch 2.9
            patch.tally.count_fallback("with fallback=True, either exporter may fill the BytesIO")
            is_ours = False
        with (
            export_lock(),
            setting(_first_operators, {}),
            setting(_frames, {}),
            full_collections_put_off(),
        ):
            exported = stock(model, args, None if is_ours else f, **options)
        if is_ours:
            advice = "torch has deprecated exporting to a BytesIO; give a file path"
            warnings.warn(advice, DeprecationWarning, stacklevel=3)
            program.save_embedded(
                program.Contents(exported.model),
                lambda outline: outline.write(exported.model_proto.SerializeToString()),
                f,
            )
        if is_ours or f is None:  # otherwise the save has counted
            patch.tally.count_call()
        return exported

    patch.wrap(host, "export_compat", export)


def install_call_stacks(_: ModuleType, patch: Patch) -> None:
    host = torch.fx.proxy
    require_mentions(host.TracerBase.create_node, ["CapturedTraceback", "extract", "summary"])
    stock, create_node = host.CapturedTraceback, host.TracerBase.create_node.__code__

    def extract(*, skip: int = 0, **options: Any) -> Any:
        known, caller = _frames.get(), sys._getframe(1)
        if known is not None and caller.f_code is create_node and not skip and not options:
            return call_stacks.CallStack(caller, known)
        # Stock can skip no frame of a stack that mixes languages.
        return stock.extract(skip=skip + (not any(options.values())), **options)

    ours = type(stock.__name__, (stock,), {"extract": staticmethod(extract)})
    patch.replace(host, "CapturedTraceback", ours)


def install_rule_filter(host: ModuleType, patch: Patch) -> None:
    from lowerkit.onnx._dynamo import rewrite_rules

    require_parameters(host.RewriteRule.try_rewrite, "self", "model", "graph_or_function", "node")

    def try_rewrite(stock: Stock, rule: Any, *args: Any, **options: Any) -> Any:
        known = _first_operators.get()
        # A tracer or a log must see every attempt.
        if known is not None and len(args) == 3 and not any(options.values()):
            if rule not in known:
                known[rule] = rewrite_rules.first_operator(rule)
            if known[rule] not in (None, args[2].op_type):
                return None
        return stock(rule, *args, **options)

    patch.wrap(host.RewriteRule, "try_rewrite", try_rewrite)


def install_lowerings(host: ModuleType, patch: Patch) -> None:
    import onnxscript

    from lowerkit.onnx._dynamo import lowering_table

    table, traced = host._registration, onnxscript.TracedOnnxFunction
    owner, infer = table._schemas, "op_signature_from_function"
    if not hasattr(owner, infer):  # torch 2.9
        owner, infer = owner.OpSignature, "from_function"
    require_mentions(table.OnnxDecompMeta.__post_init__, ["_schemas", infer])
    parse = inspect.getattr_static(traced, "function_ir")
    if not isinstance(parse, property):
        raise SeamError("TracedOnnxFunction.function_ir is not a property")

    def fill_table(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        with setting(_fills_table, True):
            return stock(*args, **kwargs)

    def function_ir(function: Any) -> Any:
        if _fills_table.get():
            return lowering_table.parsed_source(parse.__get__, function)
        return parse.__get__(function)

    def signature(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        if not _fills_table.get():
            return stock(*args, **kwargs)
        if inspect.isclass(owner):
            stock, args = functools.partial(stock, args[0]), args[1:]
        return lowering_table.signature(stock, *args, **kwargs)

    patch.wrap(table.ONNXRegistry, "from_torchlib", fill_table)
    patch.wrap(owner, infer, signature)
    patch.replace(traced, "function_ir", property(function_ir))
