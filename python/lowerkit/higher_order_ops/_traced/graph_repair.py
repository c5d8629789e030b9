"""Edits the graph that Dynamo records for a `map`, while Dynamo is still tracing.

The functions that take a `context` are called by `comptime` in recording.py. They read and set the
local variables of the function that is being traced there.
"""

import contextvars
import dataclasses
import inspect
import warnings
from typing import Any

import torch
from torch._C import DispatchKey
from torch._dynamo.comptime import ComptimeContext
from torch._dynamo.guards import install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import ConstantVariable, ListVariable
from torch._dynamo.variables.ctx_manager import DualLevelContextManager
from torch._dynamo.variables.higher_order_ops import MapHigherOrderVariable
from torch.fx.experimental.proxy_tensor import _set_make_fx_tracer
from torch.fx.experimental.symbolic_shapes import (
    ShapeEnv,
    free_unbacked_symbols,
    statically_known_true,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lowerkit.errors import MapError
from lowerkit.higher_order_ops._eager.stacking import may_have_tangents
from lowerkit.higher_order_ops._operator import RandomBodyWarning, map_impl, stock
from lowerkit.higher_order_ops._traced import integer_outputs, literals, random_draws

# The private parts of Dynamo that this module uses.
_DYNAMO_PARTS = (
    (ComptimeContext, ["_i_will_not_complain_if_bc_breaks_InstructionTranslator"]),
    (MapHigherOrderVariable, ["supports_aliasing"]),
    (DualLevelContextManager, ["_guards_singleton"]),
    (OutputGraph, ["current_tracer"]),
    (ConstantVariable, ["create", "as_python_constant", "as_proxy"]),
    (ShapeEnv, ["ignore_fresh_unbacked_symbols", "allow_scalar_outputs"]),
)

# The innermost call whose body Dynamo is reading.
_recording: contextvars.ContextVar[Any] = contextvars.ContextVar("recording", default=None)


def _translator(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _storages(value: Any) -> set[StorageWeakRef]:
    if not isinstance(value, torch.Tensor):
        return set()
    if torch._C._functorch.is_functorch_wrapped_tensor(value):
        return _storages(torch._C._functorch.get_unwrapped(value))
    if is_traceable_wrapper_subclass(value):
        return set().union(*(_storages(getattr(value, n)) for n in value.__tensor_flatten__()[0]))
    return {StorageWeakRef(value.untyped_storage())}


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _repeats(node: Any, seen: set[StorageWeakRef]) -> bool:
    """Whether the node shares memory with those seen, to which it is added."""
    storages = _storages(_example(node))
    repeats = not seen.isdisjoint(storages)
    seen |= storages
    return repeats


def find_aliased_outputs(context: Any) -> None:
    """Sets the traced `aliased`: which outputs share memory with an input or with another output.

    Only those get a copy, so a body that stock accepts gives the graph that stock gives.
    """
    translator = _translator(context)
    graph = translator.output.current_tracer.graph
    seen = set().union(*(_storages(_example(n)) for n in graph.find_nodes(op="placeholder")))
    aliased = []
    for output in translator.symbolic_locals["outputs"].items:
        node = output.as_proxy()
        is_tensor = isinstance(node, torch.fx.Proxy)
        if is_tensor:  # Dynamo would name a lone result after an item of the tuple that we return
            output._is_name_set = True
        aliased.append(is_tensor and (_repeats(node.node, seen) or node.node.graph is not graph))
    translator.symbolic_locals["aliased"] = ListVariable(
        list(map(ConstantVariable.create, aliased))
    )


def _separate_inputs(call: Any, fake_mode: Any) -> None:
    """Clones each input that shares memory with an earlier one, which `map_impl` forbids."""
    seen: set[StorageWeakRef] = set()

    def separate(node: Any) -> Any:
        if not _repeats(node, seen):
            return node
        with call.graph.inserting_before(call), fake_mode:
            copy = call.graph.call_method("clone", (node,))
            copy.meta = call.meta | {"example_value": _example(node).clone()}
        return copy

    body, xs, operands = call.args
    call.args = (body, list(map(separate, xs)), list(map(separate, operands)))


def _gate_gradients(call: Any, has_rows: Any, fake_mode: Any) -> None:
    """Passes each operand through a `where` that stops its gradient if there are no rows.

    The padding row may have an infinite slope, and zero times that is NaN. A graph that is kept
    may later get inputs that need gradients, so every float operand is gated.
    """

    def gate(node: Any) -> Any:
        value = _example(node)
        if not isinstance(value, torch.Tensor) or integer_outputs.is_integral(value):
            return node
        with call.graph.inserting_before(call), fake_mode:
            cut = call.graph.call_method("detach", (node,))
            cut.meta = call.meta | {"example_value": value.detach()}
            gated = call.graph.call_function(torch.where, (has_rows, node, cut))
            chosen = torch.where(_example(has_rows), value, _example(cut))
            gated.meta = call.meta | {"example_value": chosen}
        return gated

    call.update_arg(2, list(map(gate, call.args[2])))


def _drop_none_outputs(call: Any, body: Any) -> None:
    """Removes None from the body's outputs, where no backend expects it.

    Dynamo has already put each None into the result as a constant.
    """
    (output,) = body.graph.find_nodes(op="output")
    kept = [index for index, node in enumerate(output.args[0]) if node is not None]
    if len(kept) == len(output.args[0]):
        return
    output.args = (tuple(output.args[0][index] for index in kept),)
    body.recompile()
    call.meta["example_value"] = tuple(_example(call)[index] for index in kept)
    for item in list(call.users):
        if item.args[1] in kept:
            item.update_arg(1, kept.index(item.args[1]))
        else:
            call.graph.erase_node(item)


def _does_draw(call: Any, body: Any, fake_mode: Any, is_tracked: bool) -> bool:
    xs, operands = torch.fx.node.map_arg(call.args[1:], _example)
    with fake_mode, fake_mode.shape_env.ignore_fresh_unbacked_symbols():
        return random_draws.does_draw(body, xs, operands, is_tracked=is_tracked)


def _fix_draws(call: Any, body: Any, fake_mode: Any, is_kept: bool) -> None:
    """Makes the backward of a random body reuse the forward's draws, or warns if it cannot."""
    # An exported program is for inference, and its consumers expect the body as it was written.
    if not torch.compiler.is_exporting() and any(x.requires_grad for x in _example(call)):
        if _does_draw(call, body, fake_mode, is_tracked=True):
            with call.graph.inserting_before(call):
                fixed = call.graph.call_function(random_draws.map_with_fixed_draws, call.args)
            fixed.meta = call.meta
            call.replace_all_uses_with(fixed)
            call.graph.erase_node(call)
    elif is_kept and not _is_target_on() and _does_draw(call, body, fake_mode, is_tracked=False):
        warnings.warn(
            "map: the body draws random numbers, and torch's backward through this graph would "
            'draw others. To differentiate the graph, first call lowerkit.patch("map").',
            RandomBodyWarning,
            stacklevel=2,
        )


def _let_inductor_read_the_row_index(shapes: Any) -> None:
    """Allows item() in the graph, as `fullgraph=True` does. Inductor's loop calls it."""
    shapes.settings = dataclasses.replace(shapes.settings, allow_scalar_outputs=True)


def _is_target_on() -> bool:
    return map_impl.py_kernels[DispatchKey.CompositeExplicitAutograd] is not stock.map_dense


class _RepairedMap(MapHigherOrderVariable):  # type: ignore[misc]
    # What a body captures is known only once it has been traced, and is separated then.
    supports_aliasing = True
    is_kept = False
    is_padded = False
    has_rows: Any = None  # a node, if a padding row may get a backward
    note: Any = None  # from the body, on how to make a result of the outputs
    is_repaired = False

    def _call_function(self, translator: Any, args: Any, kwargs: Any) -> Any:
        token = _recording.set(self)
        try:
            # Inside make_fx, torch would mix that tracer's fake tensors with Dynamo's.
            with _set_make_fx_tracer(None):
                result = super()._call_function(translator, args, kwargs)
                self._repair_last_call(translator)
        finally:
            _recording.reset(token)
        self.is_repaired = True
        return result

    def _repair_last_call(self, translator: Any) -> None:
        graph = translator.output.current_tracer.graph
        call = max(graph.find_nodes(op="call_function", target=map_impl))
        # From torch 2.14 on, a body may write to its rows where no gradient is needed.
        writes = call.kwargs.get("mutated_arg_indices")
        if len(call.args) != 3 or call.kwargs.keys() - {"mutated_arg_indices"}:
            raise _unknown_dynamo("map_impl has arguments that we do not know")
        _let_inductor_read_the_row_index(translator.fake_mode.shape_env)
        body = translator.output.nn_modules[call.args[0].target]
        _drop_none_outputs(call, body)
        if not (_example(call) or writes):
            graph.erase_node(call)
            return
        if self.has_rows is not None:
            _gate_gradients(call, self.has_rows, translator.fake_mode)
        if torch.compiler.is_exporting():
            literals.lift_literals(call, body, translator.fake_mode)
        given = call.all_input_nodes
        _separate_inputs(call, translator.fake_mode)
        if not writes:
            _fix_draws(call, body, translator.fake_mode, self.is_kept)
        elif self.is_padded or call.all_input_nodes != given:
            raise MapError(
                "map: the body writes to its row, which a graph allows only if no inputs share "
                "memory and there is surely a row; write to a clone of the row"
            )


def _unknown_dynamo(cause: str) -> MapError:
    return MapError(f"map: lowerkit cannot trace it on torch {torch.__version__}: {cause}")


def check_dynamo() -> None:
    """Raises AttributeError or TypeError unless Dynamo has what this module reaches into."""
    for owner, names in _DYNAMO_PARTS:
        for name in names:
            getattr(owner, name)
    inspect.signature(MapHigherOrderVariable._call_function).bind("self", "tx", "args", "kwargs")
    _RepairedMap(map_impl)


def pass_note_out(context: Any) -> None:
    """Carries the body's `note` out through the operator.

    A traced body may return only tensors, and may change nothing outside itself.
    """
    if (operator := _recording.get()) is not None:
        operator.note = _translator(context).symbolic_locals["note"]


def finish_call(context: Any) -> None:
    """Hands the body's `note` to the caller, and refuses a call that was not repaired.

    If Dynamo has recorded it in another way, the graph could be wrong without any sign.
    """
    variables = _translator(context).symbolic_locals
    if not getattr(variables["operator"], "is_repaired", False):
        raise _unknown_dynamo("Dynamo has recorded the call in another way")
    variables["note"] = variables["operator"].note


def note_padding(context: Any) -> None:
    variables = _translator(context).symbolic_locals
    variables["operator"].has_rows = variables["has_rows"].as_proxy().node


def prepare_call(context: Any) -> None:
    """Gives the traced `record` our operator, and the facts that only Dynamo knows."""
    variables = _translator(context).symbolic_locals
    operator = variables["operator"] = _RepairedMap(map_impl)
    count = _example(variables["leaves"].items[0].as_proxy().node).size(0)
    # A size that comes from an input has an example's value, and torch specializes on zero.
    is_unknown = bool(free_unbacked_symbols(count))
    operator.is_padded = not (statically_known_true(count > 0) if is_unknown else count != 0)
    variables["may_be_empty"] = ConstantVariable.create(operator.is_padded)
    variables["has_tangents"] = ConstantVariable.create(may_have_tangents())
    install_guard(DualLevelContextManager._guards_singleton)  # or this graph would serve both cases
    if torch.onnx.is_in_onnx_export():
        from lowerkit.onnx import map_loop

        map_loop.offer_to_running_export()
        variables["may_have_backward"] = ConstantVariable.create(False)
    else:
        operator.is_kept = variables["is_kept"].as_python_constant()
