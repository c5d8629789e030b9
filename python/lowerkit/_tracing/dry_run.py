"""Works out a program's results on fake tensors, with each distinct call computed once."""

import operator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from lowerkit._tracing.call_results import CallResults, changed_results, steady_namespace
from lowerkit._tracing.layouts import size_key
from lowerkit._tracing.sizes import SizeTable
from lowerkit._tracing.unrepeatable import UnrepeatableError


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    if type(tensor) not in (FakeTensor, torch.Tensor, torch.nn.Parameter):
        raise UnrepeatableError("an input that is no plain tensor")
    return tensor.dtype, tensor.device, tensor.layout, *map(size_key, tensor.shape)


def _inputs(program: Any, args: tuple[Any, ...], mode: Any) -> dict[Node, Any]:
    """Each argument has the very sizes that the program expects, so it passes the checks."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs, given, values = program.graph_signature.input_specs, iter(args), {}
    if pytree.tree_structure((args, {})) != program.call_spec.in_spec:
        raise UnrepeatableError("nested inputs")
    for node, spec in zip(placeholders, specs, strict=True):
        expected = node.meta.get("val")
        if spec.kind is InputKind.USER_INPUT:
            values[node] = tensor = next(given)
        else:
            tensor = program.state_dict.get(spec.target, program.constants.get(spec.target))
        if _form(tensor) != _form(expected):
            raise UnrepeatableError("an input of another size or type")
        if node not in values:
            is_like = type(expected) is FakeTensor and expected.fake_mode is mode
            is_like = is_like and expected.constant is None and expected.stride() == tensor.stride()
            values[node] = expected if is_like else tensor
    return values


def _operator_of(node: Node) -> Any:
    if node.op != "call_function":
        raise UnrepeatableError("a subgraph or an attribute")
    if node.target is operator.getitem:
        return None
    op = (
        node.target
        if type(node.target) is torch._ops.OpOverload
        else getattr(node.target, "_op", 0)
    )
    if type(op) is not torch._ops.OpOverload or steady_namespace(op) is None:
        raise UnrepeatableError("a write, or a call that gives no tensor")
    return op


def results_of(
    program: Any, args: tuple[Any, ...], mode: Any, results: CallResults, sizes: SizeTable
) -> Any:
    """What `program.module()(*args)` gives. It raises UnrepeatableError before it runs anything."""
    outputs = program.graph.output_node().args[0]
    if any(
        spec.kind is not OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs
    ):
        raise UnrepeatableError("a write, or a call that gives no tensor")
    values = _inputs(program, args, mode)
    calls = {
        x: _operator_of(x) for x in program.graph.nodes if x.op not in ("placeholder", "output")
    }
    # What the caller gets must be its own, and so must what that could be a view of.
    own = set(outputs)
    for node in reversed(calls):
        op = calls[node]
        if node in own and (op is None or any(x.alias_info for x in op._schema.returns)):
            own.update(node.all_input_nodes)
    if not own.issubset(calls):
        raise UnrepeatableError("a result that is an input or a number")
    own |= changed_results(program.graph)
    load = values.__getitem__
    for node, op in calls.items():
        given, named = map_arg(node.args, load), map_arg(node.kwargs, load)
        if op is None or node in own:
            values[node] = node.target(*given, **named)
        else:
            values[node] = results.borrow(op, given, named, sizes)
    return pytree.tree_unflatten([values[node] for node in outputs], program.call_spec.out_spec)
