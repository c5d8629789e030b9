"""Runs the graph that is being lowered for its shapes alone, on made-up inputs.

The exporter has turned the graph's numbers into tensors by then, so torch's own interpreter cannot
run it. No weight is ever written to: an operator gets only copies.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from lowerkit.onnx._opset13.control_flow import Value
from lowerkit.onnx._torchscript.graph_walks import inputs_of, outputs_of

Shape = tuple[int, ...]

# Stands for an assignment to a part of its first input. It has no type.
ASSIGNMENT = "onnx::Placeholder"

# A tensor up to this many elements keeps its data, which may be sizes, counts or a mask.
_MOST_KEPT = 1 << 16
# An operator that needs data gets made-up tensors up to this many elements.
_MOST_MADE_UP = 1 << 24

_NUMBERS: dict[str, Callable[[Any], Any]] = {
    "IntType": int,
    "SymIntType": int,
    "BoolType": bool,
    "FloatType": float,
    "NumberType": lambda number: number.item() if isinstance(number, torch.Tensor) else number,
}
# Other operators may have effects beyond their results.
_OURS_TO_RUN = ("aten::", "prim::device", "prim::dtype", "prim::shape")
_FAILED = object()
# The result of a node that we cannot run and that has no traced type, and all that comes from it.
_UNKNOWN = object()


def blank(shape: Sequence[int], dtype: torch.dtype | None) -> torch.Tensor:
    is_quantized = dtype in (torch.qint8, torch.quint8, torch.qint32)
    return torch.empty(shape, dtype=torch.float32 if is_quantized else dtype, device="meta")


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    return blank(tensor.shape, tensor.dtype)


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return _without_data(tensor) if tensor.is_meta else tensor.to("cpu", copy=True)


def _made_up(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_meta:
        return _copied(tensor)
    if tensor.numel() > _MOST_MADE_UP:
        raise MemoryError("the tensor is too large to make up")
    least = -1 if tensor.is_floating_point() else 0
    return torch.randint(least, 2, tensor.shape, device="cpu").to(tensor.dtype)


def example(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An input for a run. A small one has data, since torch checks more if there is any."""
    tensor = blank(shape, dtype)
    return _made_up(tensor) if tensor.numel() <= _MOST_KEPT else tensor


def _argument(kind: Any, given: Any, convert: Callable[[Any], Any], device: str) -> Any:
    """The value as the type that an operator's schema asks for."""
    name = kind.kind()
    if name == "OptionalType":
        inner = kind.getElementType()
        is_left_out = given is None and inner.kind() != "DeviceObjType"
        return None if is_left_out else _argument(inner, given, convert, device)
    if name == "ListType":
        is_number = isinstance(given, torch.Tensor) and given.dim() == 0
        items = [given] if is_number else given
        return [_argument(kind.getElementType(), item, convert, device) for item in items]
    if name == "TensorType":
        return given if given is None else convert(torch.as_tensor(given))
    if name in _NUMBERS:
        is_unknown = isinstance(given, torch.Tensor) and given.is_meta
        return _NUMBERS[name](convert(given) if is_unknown else given)
    return torch.device(device) if name == "DeviceObjType" else given


def _overloads(node: Any) -> Iterator[Any]:
    """Those that take the node's number of inputs. One that torch has matched is the only one."""
    namespace, _, operator = node.kind().partition("::")
    packet = getattr(getattr(torch.ops, namespace), operator)
    matched = node.schema()
    for overload in (getattr(packet, name) for name in packet.overloads()):
        schema = overload._schema
        if len(schema.arguments) == node.inputsSize() and matched in (str(schema), "(no schema)"):
            yield overload


def _call(node: Any, given: list[Any], convert: Callable[[Any], Any], device: str) -> Any:
    for overload in _overloads(node):
        with contextlib.suppress(Exception):
            parameters = overload._schema.arguments
            values = [
                _argument(each.type, value, convert, device)
                for each, value in zip(parameters, given, strict=True)
            ]
            named = {p.name: v for p, v in zip(parameters, values, strict=True) if p.kwarg_only}
            return overload(*values[: len(values) - len(named)], **named)
    return _FAILED


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _run_operator(node: Any, given: list[Any]) -> Any:
    result = _call(node, given, _without_data, "meta")
    has_data = not any(tensor.is_meta for tensor in _tensors(given))
    if has_data and all(tensor.numel() <= _MOST_KEPT for tensor in _tensors([given, result])):
        return _call(node, given, _copied, "cpu")
    for convert in (_copied, _made_up):
        if result is _FAILED:
            result = _call(node, given, convert, "cpu")
    return tree_map_only(torch.Tensor, _without_data, result)


def _run_node(node: Any, given: list[Any]) -> list[Any] | None:
    """A result for each output, or None if the node cannot be run on these inputs."""
    kind, count = node.kind(), node.outputsSize()
    if kind == "prim::Constant":
        return [node.output().toIValue()]
    if kind == ASSIGNMENT:
        return given[:1]
    if kind in ("prim::ListConstruct", "prim::TupleConstruct"):
        return [given]
    if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
        result = given[0]
    elif kind == "prim::ConstantChunk" and isinstance(given[0], torch.Tensor):
        result = given[0].chunk(node.i("chunks"), node.i("dim"))
    elif not kind.startswith(_OURS_TO_RUN) or (result := _run_operator(node, given)) is _FAILED:
        return None
    elif count == 1 and not node.hasAttribute("_outputs"):
        return [result]
    return list(result) if isinstance(result, list | tuple) and len(result) == count else None


class Run(NamedTuple):
    shapes: dict[int, Shape]  # by each value's number
    is_whole: bool  # or a node has rejected its inputs, and the shapes end there


class TrialRuns:
    """The runs of one graph. `traced` gives a tensor like the one that a value was traced with."""

    def __init__(self, graph: Any, traced: Callable[[Value], torch.Tensor | None]) -> None:
        self._nodes = [
            (node, list(inputs_of(node)), list(outputs_of(node))) for node in graph.nodes()
        ]
        self._traced = functools.cache(traced)
        # The positions of the nodes that we cannot run, such as other libraries' operators.
        self._opaque: set[int] = set()

    def _guess(self, output: Value, inputs: list[Value], given: list[Any]) -> Any:
        """The traced result, with each size scaled as an input's at the same position is."""
        if (traced := self._traced(output)) is None:
            return _UNKNOWN
        shape = list(traced.shape)
        for value, now in zip(inputs, given, strict=True):
            if (before := self._traced(value)) is not None and isinstance(now, torch.Tensor):
                sizes = zip(traced.shape, before.shape, now.shape, strict=False)
                for dim, (own, old, new) in enumerate(sizes):
                    if old not in (0, new) and (own == old or before.dim() == traced.dim()):
                        shape[dim] = max(own * new // old, 1)
        return blank(shape, traced.dtype)

    def run(self, inputs: Mapping[int, Any], is_as_traced: bool) -> Run:
        """A run as traced comes first. It finds the nodes that fail whatever their sizes."""
        values, is_whole = dict(inputs), True
        for position, (node, reads, writes) in enumerate(self._nodes):
            given, results = [values.get(value.unique(), _UNKNOWN) for value in reads], None
            if any(each is _UNKNOWN for each in given):
                results = [_UNKNOWN] * len(writes)
            elif position not in self._opaque:
                with contextlib.suppress(Exception):
                    results = _run_node(node, given)
            if results is None:
                if not (is_as_traced or position in self._opaque):
                    is_whole = False
                    break
                self._opaque.add(position)
                results = [self._guess(output, reads, given) for output in writes]
            values.update(zip((value.unique() for value in writes), results, strict=True))
        shapes = {n: tuple(v.shape) for n, v in values.items() if isinstance(v, torch.Tensor)}
        return Run(shapes, is_whole)
