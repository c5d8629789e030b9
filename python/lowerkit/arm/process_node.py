"""Adds a graph's nodes to a TOSA serializer, with the API of ExecuTorch's Arm `process_node`.

The examples of its functions begin with this:

    >>> from executorch.backends.arm.tosa.specification import TosaSpecification
    >>> from lowerkit.arm.serializer import TosaSerializer
    >>> class Model(torch.nn.BatchNorm1d):
    ...     def forward(self, x):
    ...         return (x - self.running_mean) * self.weight + torch.tensor([1.0, 2.0])
    >>> program = torch.export.export(Model(2), (torch.ones(1, 2),))
    >>> nodes = {node.name: node for node in program.graph.nodes}
    >>> graph = TosaSerializer("")
    >>> spec = TosaSpecification.create_from_string("TOSA-1.0+FP")
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import tosa_serializer as ts
from executorch.backends.arm import process_node as _stock
from executorch.backends.arm.tosa.dialect.shape import is_shape_op_node
from executorch.backends.arm.tosa.mapping import TosaArg, TosaSpecialDtype
from numpy.typing import NDArray
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx import GraphModule, Node

from lowerkit._weights import stream
from lowerkit._weights.tensor import permuted_view, to_numpy
from lowerkit.arm import _encoding, _signature, serializer

# executorch 1.2 permutes shapes and data here. Later releases have done so in their passes.
_APPLIES_DIM_ORDER = hasattr(_stock, "_tensor_to_numpy_with_dim_order")
# From executorch 1.6, a buffer that the graph writes to is a TOSA variable.
_HAS_VARIABLES = hasattr(_stock, "process_inputs_to_mutable_buffers")

_CONSTANT_KINDS = {
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
    InputKind.CONSTANT_TENSOR: "lifted tensor constant",
}


class _Stored(NamedTuple):
    """A placeholder's tensor, checked against its TOSA type."""

    argument: Any  # the TosaArg, which has the name and the type
    values: NDArray[Any]
    shape: list[int]
    payload: stream.Payload  # the values as the bytes of that type


def _tensor_to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    return to_numpy(tensor)


def _tensor_to_numpy_with_dim_order(
    tensor: torch.Tensor, dim_order: tuple[int, ...]
) -> NDArray[Any]:
    return to_numpy(tensor, dim_order)


def _argument(value: Any, tosa_spec: Any, *, is_stored: bool) -> Any:
    """Makes a TosaArg. Stock's class refuses int64, and counts a pair of 4-bit floats as one."""
    fake = value.meta.get("val") if isinstance(value, Node) else None
    dtype = getattr(fake, "dtype", None)
    if dtype is torch.float4_e2m1fn_x2:
        argument = TosaArg(value, tosa_spec)
        argument.shape = (*argument.shape[:-1], 2 * (argument.shape or (1,))[-1])
        return argument
    if dtype is not torch.int64:
        return TosaArg(value, tosa_spec)
    is_tagged = value.meta.get(TosaSpecialDtype.meta_key()) is not None
    # TOSA 1.1 can store an int64, but ExecuTorch lowers no operator on one.
    if not is_tagged and not (is_stored and tosa_spec.version.release >= (1, 1)):
        return TosaArg(value, tosa_spec)
    value.meta["val"] = value.meta["val"].to(torch.int32)
    try:
        argument = TosaArg(value, tosa_spec)
    finally:
        value.meta["val"] = fake
    if not is_tagged:
        argument.dtype = ts.DType.INT64
    return argument


def _arguments(node: Node, role: str, values: Sequence[Any], tosa_spec: Any) -> list[Any]:
    is_stored = role in _CONSTANT_KINDS.values()
    try:
        return [_argument(value, tosa_spec, is_stored=is_stored) for value in values]
    except ValueError as error:
        raise ValueError(f"cannot lower the {role} {node.name!r} to TOSA: {error}") from error


def _dim_order(argument: Any) -> Sequence[int] | None:
    return argument.dim_order if _APPLIES_DIM_ORDER else None


def _stored_shape(argument: Any) -> list[int]:
    sizes = [-1 if isinstance(size, torch.SymInt) else size for size in argument.shape]
    order = _dim_order(argument)
    return sizes if order is None else [sizes[axis] for axis in order]


def process_call_function(
    node: Node, tosa_graph: Any, node_visitors: Mapping[str, Any], tosa_spec: Any
) -> None:
    """Declare an operator's result, and have its visitor emit the TOSA operators.

    Args:
        node: A `call_function` node.
        tosa_graph: The `TosaSerializer` to add to.
        node_visitors: ExecuTorch's visitors, by the name of their operator.
        tosa_spec: The `TosaSpecification` to lower to.

    Example:
        >>> process_call_function(node, graph, get_node_visitors(spec), spec)  # doctest: +SKIP
    """
    *inputs, output = _arguments(node, "operator", [*node.args, node], tosa_spec)
    if not (output.multiple_output_names or is_shape_op_node(node)):
        block = tosa_graph.currRegion.currBasicBlock
        block.addTensor(output.name, _stored_shape(output), output.dtype)
    if node.target is not operator.getitem:
        visitor = node_visitors.get(node.target.__name__)
        if visitor is None:
            raise RuntimeError(
                f"Unknown operator {node.target}: {tosa_spec} has no lowering for it"
            )
        visitor.define_node(node, tosa_graph, inputs, output)


def process_inputs(node: Node, tosa_graph: Any, tosa_spec: Any) -> None:
    """Declare an input of the TOSA graph.

    Args:
        node: The input's placeholder.
        tosa_graph: The `TosaSerializer` to add to.
        tosa_spec: The `TosaSpecification` to lower to.

    Example:
        >>> process_inputs(nodes["x"], graph, spec)
    """
    [argument] = _arguments(node, "input", [node], tosa_spec)
    tensor = ts.TosaSerializerTensor(argument.name, _stored_shape(argument), argument.dtype)
    tosa_graph.addInputTensor(tensor)


def _stored_value(
    kind: InputKind, node: Node, edge_program: ExportedProgram, tosa_spec: Any
) -> _Stored:
    role = _CONSTANT_KINDS[kind]
    [argument] = _arguments(node, role, [node], tosa_spec)
    spec = _signature.input_spec(edge_program, node.name)
    tensor = _signature.value_of(edge_program, spec) if spec and spec.kind == kind else None
    if not isinstance(tensor, torch.Tensor | np.ndarray):
        # Stock checks a lifted constant by assertion.
        error_type = AssertionError if kind == InputKind.CONSTANT_TENSOR else TypeError
        raise error_type(f"the {role} {node.name!r} is a {type(tensor).__name__}, not a tensor")
    if not isinstance(tensor, np.ndarray) and tensor.dtype is torch.float4_e2m1fn_x2:
        tensor = tensor.detach().view(torch.uint8)
    try:
        values = permuted_view(tensor, _dim_order(argument))
    except ValueError as error:  # it is unreadable, or its rank does not suit the dim_order
        raise type(error)(f"constant {argument.name!r}: {error}") from None
    type_name = ts.DTypeNames[argument.dtype]
    shape, data = _encoding.encode(argument.name, values, type_name, _stored_shape(argument))
    payload = stream.Payload(argument.name, stream.size_of([data]), lambda: [data])
    return _Stored(argument, values, shape, payload)


def _process_constant(
    kind: InputKind, node: Node, tosa_graph: Any, edge_program: ExportedProgram, tosa_spec: Any
) -> None:
    argument, values, shape, payload = _stored_value(kind, node, edge_program, tosa_spec)
    if not serializer.is_extended(tosa_graph):
        serializer.add_constant(tosa_graph, shape, argument.dtype, payload)
    elif hasattr(_stock, "_add_const"):  # it also handles the narrow floats of executorch 1.4
        _stock._add_const(tosa_graph, to_numpy(values), argument, name=argument.name)
    else:
        array = to_numpy(values)
        if hasattr(_stock, "_prepare_const_values_for_tosa_dtype"):  # executorch 1.3
            array = _stock._prepare_const_values_for_tosa_dtype(array, argument.dtype)
        tosa_graph.addConst(shape, argument.dtype, array, name=argument.name)


def process_inputs_to_parameters(
    node: Node, tosa_graph: Any, edge_program: ExportedProgram, tosa_spec: Any
) -> None:
    """Add a parameter as a constant. A value that its TOSA type cannot hold is a ValueError.

    Args:
        node: The parameter's placeholder.
        tosa_graph: The `TosaSerializer` to add to.
        edge_program: The program that holds the tensor.
        tosa_spec: The `TosaSpecification` to lower to.

    Example:
        >>> process_inputs_to_parameters(nodes["p_weight"], graph, program, spec)
    """
    _process_constant(InputKind.PARAMETER, node, tosa_graph, edge_program, tosa_spec)


def _variable_name(buffer_name: str) -> str:
    return f"{buffer_name}_variable"


def _add_transfer(tosa_graph: Any, op: Any, source: str, destination: str) -> None:
    attribute = ts.TosaSerializerAttribute()
    attribute.setAttribute(op)
    tosa_graph.addOperator(op, [source], [destination], attribute)


def is_mutable_buffer(node: Node, edge_program: ExportedProgram) -> bool:
    """Whether a placeholder is a buffer that the graph writes to.

    Args:
        node: The placeholder.
        edge_program: The program that it belongs to.

    Example:
        >>> is_mutable_buffer(nodes["b_running_mean"], program)
        False
    """
    spec = _signature.input_spec(edge_program, node.name)
    if spec is None or spec.kind != InputKind.BUFFER:
        return False
    return spec.target in edge_program.graph_signature.buffers_to_mutate.values()


def process_inputs_to_mutable_buffers(
    node: Node, tosa_graph: Any, edge_program: ExportedProgram, tosa_spec: Any
) -> None:
    """Add a buffer that the graph writes to as a TOSA variable, as executorch 1.6 does.

    Args:
        node: The buffer's placeholder.
        tosa_graph: The `TosaSerializer` to add to.
        edge_program: The program that holds the variable's first value.
        tosa_spec: The `TosaSpecification` to lower to.

    Example:
        >>> process_inputs_to_mutable_buffers(node, graph, program, spec)  # doctest: +SKIP
    """
    argument, _, shape, start = _stored_value(InputKind.BUFFER, node, edge_program, tosa_spec)
    dtype = argument.dtype
    variable = start._replace(name=_variable_name(start.name))
    serializer.add_variable(tosa_graph, shape, dtype, variable, start.name)
    tosa_graph.currRegion.currBasicBlock.addTensor(start.name, shape, dtype)
    _add_transfer(tosa_graph, ts.Op.VARIABLE_READ, variable.name, start.name)


def process_inputs_to_buffers(
    node: Node, tosa_graph: Any, edge_program: ExportedProgram, tosa_spec: Any
) -> None:
    """Add a buffer as a constant. A value that its TOSA type cannot hold is a ValueError.

    Args:
        node: The buffer's placeholder.
        tosa_graph: The `TosaSerializer` to add to.
        edge_program: The program that holds the tensor.
        tosa_spec: The `TosaSpecification` to lower to.

    Example:
        >>> process_inputs_to_buffers(nodes["b_running_mean"], graph, program, spec)
    """
    _process_constant(InputKind.BUFFER, node, tosa_graph, edge_program, tosa_spec)


def process_inputs_to_lifted_tensor_constants(
    node: Node, tosa_graph: Any, edge_program: ExportedProgram, tosa_spec: Any
) -> None:
    """Add a tensor constant as a constant. A value that its TOSA type cannot hold is a ValueError.

    Args:
        node: The tensor constant's placeholder.
        tosa_graph: The `TosaSerializer` to add to.
        edge_program: The program that holds the tensor.
        tosa_spec: The `TosaSpecification` to lower to.

    Example:
        >>> node = nodes["c_lifted_tensor_0"]
        >>> process_inputs_to_lifted_tensor_constants(node, graph, program, spec)
    """
    _process_constant(InputKind.CONSTANT_TENSOR, node, tosa_graph, edge_program, tosa_spec)


def _is_submodule_input(node: Node, containing_graph_module: GraphModule) -> bool:
    return node.op == "placeholder" and bool(node.meta.get("is_input"))


def process_placeholder(
    node: Node,
    tosa_graph: Any,
    edge_program: ExportedProgram,
    containing_graph_module: GraphModule | None,
    tosa_spec: Any,
) -> None:
    """Add any placeholder: as an input, a constant or a variable, as the program's signature says.

    Args:
        node: The placeholder.
        tosa_graph: The `TosaSerializer` to add to.
        edge_program: The program that it belongs to.
        containing_graph_module: For a subgraph of `cond` or `while_loop`, the module around it.
        tosa_spec: The `TosaSpecification` to lower to.

    Example:
        >>> process_placeholder(nodes["p_bias"], graph, program, None, spec)
    """
    if node.name != node.target:
        raise ValueError(f"placeholder {node.name!r} does not match its target {node.target!r}")
    if node.args:
        raise ValueError(f"placeholder {node.name!r} must not have default values")
    if containing_graph_module and _is_submodule_input(node, containing_graph_module):
        process_inputs(node, tosa_graph, tosa_spec)
        return
    spec = _signature.input_spec(edge_program, node.name)
    kind = None if spec is None or isinstance(spec.arg, ConstantArgument) else spec.kind
    if kind == InputKind.USER_INPUT:
        process_inputs(node, tosa_graph, tosa_spec)
    elif _HAS_VARIABLES and is_mutable_buffer(node, edge_program):
        process_inputs_to_mutable_buffers(node, tosa_graph, edge_program, tosa_spec)
    elif kind in _CONSTANT_KINDS:
        _process_constant(kind, node, tosa_graph, edge_program, tosa_spec)
    elif kind == InputKind.CUSTOM_OBJ:
        raise NotImplementedError(f"placeholder {node.name!r} is a lifted custom object")
    else:
        raise RuntimeError(f"placeholder {node.name!r} is of unknown type: no input or constant")


def process_output(
    node: Node, tosa_graph: Any, tosa_spec: Any, edge_program: ExportedProgram | None = None
) -> None:
    """Declare the outputs of the TOSA graph, whose tensors must have been added.

    Args:
        node: The graph's `output` node.
        tosa_graph: The `TosaSerializer` to add to.
        tosa_spec: The `TosaSpecification` to lower to.
        edge_program: From executorch 1.6, it says which results are written to a buffer.

    Example:
        >>> process_output(nodes["output"], graph, spec)  # doctest: +SKIP
    """
    tensors, results = tosa_graph.currRegion.currBasicBlock.tensors, node.args[0]
    buffers = _signature.written_buffers(edge_program) if _HAS_VARIABLES and edge_program else {}
    arguments = _arguments(node, "output", results, tosa_spec)
    for result, argument in zip(results, arguments, strict=True):
        if result.name in buffers:
            variable = _variable_name(buffers[result.name])
            _add_transfer(tosa_graph, ts.Op.VARIABLE_WRITE, argument.name, variable)
        else:
            tosa_graph.addOutputTensor(tensors[argument.name])
