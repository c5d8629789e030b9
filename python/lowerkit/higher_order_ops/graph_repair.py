"""Runs while Dynamo traces a `map`, and edits its graph. `comptime` names the traced locals."""

from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, ListVariable
from torch._dynamo.variables.higher_order_ops import MapHigherOrderVariable
from torch.fx.experimental.proxy_tensor import _set_make_fx_tracer
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lowerkit.higher_order_ops import draws
from lowerkit.higher_order_ops.map import map_impl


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
    """Only these get a copy, so a body that stock accepts gives the graph that stock gives."""
    translator = _translator(context)
    graph = translator.output.current_tracer.graph
    seen = set().union(*(_storages(_example(n)) for n in graph.find_nodes(op="placeholder")))
    aliased = []
    for output in translator.symbolic_locals["outputs"].items:
        node = output.as_proxy()
        is_tensor = isinstance(node, torch.fx.Proxy)
        aliased.append(is_tensor and (_repeats(node.node, seen) or node.node.graph is not graph))
    translator.symbolic_locals["aliased"] = ListVariable(
        list(map(ConstantVariable.create, aliased))
    )


def _separate_inputs(call: Any, fake_mode: Any) -> None:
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


def _gated(operand: torch.Tensor, has_rows: torch.Tensor) -> torch.Tensor:
    return torch.where(has_rows, operand, operand.detach())


def _gate_gradients(call: Any, has_rows: Any, fake_mode: Any) -> None:
    """The padding row may have an infinite slope, and zero times that is NaN."""

    def gate(node: Any) -> Any:
        if not getattr(_example(node), "requires_grad", False):
            return node
        with call.graph.inserting_before(call), fake_mode:
            gated = call.graph.call_function(_gated, (node, has_rows))
            gated.meta = call.meta | {"example_value": _gated(_example(node), _example(has_rows))}
        return gated

    call.update_arg(2, list(map(gate, call.args[2])))


def _drop_none_outputs(call: Any, body: Any) -> None:
    """Dynamo has put them into the result as constants, and no backend expects them in a graph."""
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


def _needs_fixed_draws(call: Any, body: Any, fake_mode: Any) -> bool:
    # An exported program is for inference, and its consumers expect the body as it was written.
    if torch.compiler.is_exporting() or not any(x.requires_grad for x in _example(call)):
        return False
    xs, operands = torch.fx.node.map_arg(call.args[1:], _example)
    shapes = fake_mode.shape_env
    with fake_mode, shapes.ignore_fresh_unbacked_symbols():
        return draws.does_draw(body, [*(torch.select_copy(x, 0, 0) for x in xs), *operands])


def _repair_last_call(translator: Any, has_rows: Any) -> None:
    graph = translator.output.current_tracer.graph
    call = max(graph.find_nodes(op="call_function", target=map_impl))
    body = translator.output.nn_modules[call.args[0].target]
    _drop_none_outputs(call, body)
    if not _example(call):
        graph.erase_node(call)
        return
    if has_rows is not None and any(x.requires_grad for x in _example(call)):
        _gate_gradients(call, has_rows, translator.fake_mode)
    _separate_inputs(call, translator.fake_mode)
    if _needs_fixed_draws(call, body, translator.fake_mode):
        with graph.inserting_before(call):
            fixed = graph.call_function(draws.map_with_fixed_draws, call.args)
        fixed.meta = call.meta
        call.replace_all_uses_with(fixed)
        graph.erase_node(call)


class _RepairedMap(MapHigherOrderVariable):  # type: ignore[misc]
    # What a body captures is known only once it has been traced, and is separated then.
    supports_aliasing = True
    has_rows: Any = None  # a node, if there may be a padding row

    def _call_function(self, translator: Any, args: Any, kwargs: Any) -> Any:
        # Inside make_fx, torch would mix that tracer's fake tensors with Dynamo's.
        with _set_make_fx_tracer(None):
            result = super()._call_function(translator, args, kwargs)
            _repair_last_call(translator, self.has_rows)
        return result


def note_padding(context: Any) -> None:
    variables = _translator(context).symbolic_locals
    variables["operator"].has_rows = variables["has_rows"].as_proxy().node


def prepare_call(context: Any) -> None:
    variables = _translator(context).symbolic_locals
    variables["operator"] = _RepairedMap(map_impl)
    count = _example(variables["leaves"].items[0].as_proxy().node).size(0)
    # A size that comes from an input has an example's value, and torch specializes on zero.
    is_unknown = bool(free_unbacked_symbols(count))
    has_rows = statically_known_true(count > 0) if is_unknown else bool(count != 0)
    variables["may_be_empty"] = ConstantVariable.create(not has_rows)
    if torch.onnx.is_in_onnx_export():
        from lowerkit.onnx import map_loop

        map_loop.offer_to_running_export()
