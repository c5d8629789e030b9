"""Decomposes each distinct call once in `run_decompositions`, and replays it for the others."""

import contextvars
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch._subclasses import functional_tensor
from torch.fx.experimental import proxy_tensor, symbolic_shapes

from lowerkit._hooks.contract import Patch, Stock, require_fingerprint, setting, this_thread
from lowerkit._tracing.decomposition import Pass
from lowerkit._tracing.size_nodes import SizeNodes
from lowerkit._tracing.sizes import SizeTable, is_served
from lowerkit._tracing.values import Tensors

_MODES = torch._C._TorchDispatchModeKey
# A replay skips these, so it must know all the state that they keep.
_TRACER_CODE = (
    "proxy_call",
    "set_meta",
    "set_original_aten_op",
    "TorchFunctionMetadataMode.__torch_function__",
)
# The steps of torch.func's transforms that a graph may hold. Only those of `vmap` are understood.
_TRANSFORMS = "torch._functorch.predispatch"
_VMAP = (
    *("_add_batch_dim", "_remove_batch_dim", "lazy_load_decompositions"),
    *("_vmap_increment_nesting", "_vmap_decrement_nesting"),
)
_FUNCTIONAL_CODE = ("FunctionalTensor.__new__", "FunctionalTensorMode.__torch_dispatch__")


@dataclass
class _Decomposing:
    running: Pass | None = None


_decomposing: contextvars.ContextVar[_Decomposing | None] = contextvars.ContextVar(
    "decomposing", default=None
)


def _is_torchs(function: Any) -> bool:
    """A wrapper copies the name of a function's module, but not its globals."""
    if isinstance(function, functools.partial):
        return _is_torchs(function.func)
    if type(function) is not FunctionType:
        return getattr(function, "__module__", None) in ("torch._ops.aten", "torch._ops.prims")
    home, wrapped = function.__globals__.get("__name__", ""), vars(function).get("__wrapped__")
    return home.startswith("torch.") and (wrapped is None or _is_torchs(wrapped))


def _marking_foreign(table: Mapping[Any, Stock], state: _Decomposing) -> dict[Any, Stock]:
    """A user's own decomposition may keep state, so no call that reaches one is replayed."""

    def marking(function: Stock) -> Stock:
        @functools.wraps(function)
        def decomposition(*args: Any, **kwargs: Any) -> Any:
            if state.running is not None and state.running.recording is not None:
                state.running.recording.spoil("a decomposition that is not torch's")
            return function(*args, **kwargs)

        return decomposition

    return {op: how if _is_torchs(how) else marking(how) for op, how in table.items()}


def _has_tangents(graph: Any) -> bool:
    """No layout shows a tensor's tangent, and no schema shows a write to one."""
    functions = (node.target for node in graph.nodes if type(node.target) is FunctionType)
    return any(x.__module__ == _TRANSFORMS and x.__name__ not in _VMAP for x in functions)


def _obstacle(graph: Any, fake_mode: Any, functional_mode: Any, proxy_mode: Any) -> str | None:
    """Why a whole pass is left to stock."""
    if not is_served():
        return "the hook on sizes is off"
    if fake_mode is None or type(functional_mode) is not functional_tensor.FunctionalTensorMode:
        return "a pass that does not functionalize"
    if fake_mode.propagate_real_tensors:
        return "real tensors are computed too"
    if getattr(fake_mode.shape_env, "_translation_validation_enabled", False):
        return "translation validation"
    if proxy_mode is not None and type(proxy_mode.tracer.symnode_tracker) is not SizeNodes:
        return "the hook on size nodes is off"
    if torch._export.config.detect_non_strict_fake_tensor_leaks:
        return "torch looks for leaked tensors"
    if proxy_mode is not None and proxy_mode.emulate_precision_casts:
        return "precision casts are emulated"
    ours = (proxy_tensor.TorchFunctionMetadataMode, torch.utils._device.DeviceContext)
    modes = torch.overrides._get_current_function_mode_stack()
    infra = sum(mode is not None for mode in (fake_mode, functional_mode, proxy_mode))
    if torch._C._len_torch_dispatch_stack() > infra or any(type(m) not in ours for m in modes):
        return "a mode of the user's"
    if _has_tangents(graph):
        return "forward-mode differentiation"
    return None


def install(host: ModuleType, patch: Patch) -> None:
    require_fingerprint(
        torch.fx.interpreter,
        ["Interpreter.run", "Interpreter.run_node"],
        {"27b3100c07": "torch 2.13 to 2.16"},
    )
    require_fingerprint(
        symbolic_shapes, ["PropagateUnbackedSymInts.run_node"], {"f5b57004be": "torch 2.13 to 2.16"}
    )
    require_fingerprint(
        proxy_tensor, _TRACER_CODE, {"da6c7c3625": "torch 2.13", "128fcd9f1b": "torch 2.14 to 2.16"}
    )
    require_fingerprint(
        functional_tensor,
        _FUNCTIONAL_CODE,
        {
            "f6c0ac01ff": "torch 2.13",
            "b6a1a699c7": "torch 2.14",
            "8771527c75": "torch 2.15 and 2.16",
        },
    )

    require_fingerprint(
        torch.fx.traceback,
        ["set_current_meta", "set_current_replay_node"],
        {"793b20a045": "torch 2.13 to 2.16"},
    )

    def count(reason: str | None) -> None:
        if reason is None:
            patch.count_step()
        else:
            patch.count_skipped_step(reason)

    def decompose(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        state = _Decomposing()
        for name in ("cia_to_decomp", "python_decomp_table"):
            kwargs[name] = _marking_foreign(kwargs[name], state)
        with setting(_decomposing, state):
            return stock(*args, **kwargs)

    def run(stock: Stock, interpreter: Any, /, *args: Any, **kwargs: Any) -> Any:
        state, scope = _decomposing.get(), this_thread.scope
        if state is None or scope is None or state.running is not None:
            return stock(interpreter, *args, **kwargs)
        modes: list[Any] = [
            torch._C._get_dispatch_mode(key)
            for key in (_MODES.FAKE, _MODES.FUNCTIONAL, _MODES.PROXY)
        ]
        if (reason := _obstacle(interpreter.graph, *modes)) is not None:
            patch.count_fallback(reason)
            return stock(interpreter, *args, **kwargs)
        table = scope.table(SizeTable)
        tensors = Tensors(modes[0], modes[1], modes[2] and modes[2].tracer, table)
        state.running = Pass(interpreter, tensors, table, count)
        interpreter.run_node = state.running.run_node
        try:
            return stock(interpreter, *args, **kwargs)
        finally:
            state.running = None
            del interpreter.run_node

    patch.wrap(host, "_decompose_and_get_gm_with_new_signature_constants", decompose)
    patch.wrap(symbolic_shapes.PropagateUnbackedSymInts, "run", run)
