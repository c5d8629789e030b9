"""Walks a frozen TorchScript graph into the plain records that C lowers.

Each value of the graph has a slot, which holds one of:

    None, a bool, an int, a float or a str
    ...                                        computed by a node, or of no use to us
    bytes                                      why NNAPI cannot hold this constant
    (..., number, bits of its dtype)           a tensor of rank 0
    (array, type, scale, zero point, tensor)   any other tensor; the array shows its memory
    a tuple of the above                       a list, or packed quantized parameters

The slot of an input holds its memory format, or why NNAPI cannot take it.
"""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lowerkit import _C, torch_memory
from lowerkit.errors import UnreadableTensorError
from lowerkit.nnapi.codes import FLOAT, INT, QUANT8, QUANT16

_HIGHEST_RANK = 4
_CONVOLUTION_ARGUMENTS = 9  # the rest are hints for cuDNN
_FORMAT_UNKNOWN, _CONTIGUOUS, _CHANNELS_LAST = range(3)
_PLAIN = frozenset([type(None), bool, int, float, str])
_TYPES = {torch.float32: FLOAT, torch.int32: INT, torch.quint8: QUANT8, torch.qint32: INT}
_FLOAT32 = np.dtype(np.float32)
_STORED_AS: dict[Any, tuple[Any, np.dtype[Any]]] = {
    torch.qint8: (torch.int8, np.dtype(np.int8)),
    torch.quint8: (torch.uint8, np.dtype(np.uint8)),
    torch.qint32: (torch.int32, np.dtype(np.int32)),
}
_to_dlpack = torch.utils.dlpack.to_dlpack

InputRecord = tuple[tuple[int, ...], int, float, int, bool]
NodeRecord = tuple[str, tuple[int, ...], int, int]


class _UnsupportedError(Exception):
    pass


def _quick_view(tensor: Any, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """`as_array(pin=False)` in a fifth of the time, for the dense tensors that weights nearly
    always are. None for any other."""
    try:
        order = None if tensor.is_contiguous() else (0, 2, 3, 1)
        if order and not tensor.is_contiguous(memory_format=torch.channels_last):
            return None
        if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_neg():
            return None
        storage = tensor.untyped_storage()
        place = storage, storage.nbytes(), tensor.storage_offset()
        array = _C.permute_small(_to_dlpack(tensor), order, dtype, *place)
    except (BufferError, RuntimeError):
        return None
    return array.transpose(0, 3, 1, 2) if order and array is not None else array


def _nodes_between(first: Any, last: Any) -> list[Any]:
    """Quicker than nodes(), whose iterator ties the life of each node to its own."""
    nodes, previous = [], torch._C.Node.prev
    while (last := previous(last)) is not first:
        nodes.append(last)
    return nodes[::-1]


def _memory_format(example: Any, nhwc: bool) -> int:
    """That of the example's own strides. An empty one, with flexible sizes, has none to go by."""
    if example.ndim != _HIGHEST_RANK or example.layout is not torch.strided:
        return _FORMAT_UNKNOWN
    is_channels_last = example.is_contiguous(memory_format=torch.channels_last)
    if not example.numel():
        return _CHANNELS_LAST if nhwc or is_channels_last else _CONTIGUOUS
    if example.is_contiguous():
        return _CONTIGUOUS
    return _CHANNELS_LAST if is_channels_last else _FORMAT_UNKNOWN


def _int16_form(tensor: Any) -> tuple[int, float, int]:
    if getattr(tensor, "nnapi_dtype", None) not in QUANT16:
        raise _UnsupportedError(f"an int16 tensor needs an `nnapi_dtype` out of {QUANT16}")
    try:
        scale, zero_point = float(tensor.nnapi_scale), operator.index(tensor.nnapi_zero_point)
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise _UnsupportedError(
            "an int16 tensor needs a float `nnapi_scale` and an integer `nnapi_zero_point`"
        ) from None
    if abs(zero_point) >> 31:
        raise _UnsupportedError("`nnapi_zero_point` is beyond int32")
    return int(tensor.nnapi_dtype), scale, zero_point


class Records:
    def __init__(self, use_int16: bool) -> None:
        self.values: list[object] = []
        self.inputs: list[InputRecord] = []
        self.nodes: list[NodeRecord] = []
        self.origins: list[Any] = []  # the graph's node for each of `nodes`
        self._use_int16 = use_int16
        self._slots: dict[Any, int] = {}
        self._objects: dict[Any, Any] = {}
        self._lenses: dict[Any, Any] = {}  # plain tensors, to be pointed at quantized ones

    def walk(self, module: Any, graph: Any, examples: Iterable[Any]) -> int:
        """Returns the slot of the graph's result."""
        this, *arguments = graph.inputs()
        for argument, example in zip(arguments, examples, strict=True):
            self._slots[argument] = self._new_slot(self._add_input(example))
        self._slots[this], self._objects[this] = self._new_slot(...), module
        self._add_nodes(_nodes_between(graph.param_node(), graph.return_node()))
        return self._slots[graph.return_node().input()]

    def _new_slot(self, value: object) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _form(self, tensor: Any, dtype: Any) -> tuple[int, float, int]:
        """The operand type, scale and zero point."""
        if tensor.ndim > _HIGHEST_RANK:
            raise _UnsupportedError(f"a tensor has rank {tensor.ndim}; NNAPI allows 4 at most")
        if dtype is torch.int16:
            if not self._use_int16:
                raise _UnsupportedError("int16 needs use_int16_for_qint16=True")
            return _int16_form(tensor)
        if dtype not in _TYPES:
            raise _UnsupportedError(f"PyTorch's NNAPI loader has no operand type for {dtype}")
        if dtype not in _STORED_AS:
            return _TYPES[dtype], 0.0, 0
        if tensor.qscheme() is not torch.per_tensor_affine:
            raise _UnsupportedError(
                "a tensor is quantized per channel, and PyTorch's NNAPI loader cannot pass on "
                "per-channel scales; quantize per tensor, as the qnnpack qconfig does"
            )
        zero_point = tensor.q_zero_point()
        if dtype is torch.qint32 and zero_point:
            raise _UnsupportedError(f"a qint32 tensor must have zero point 0, not {zero_point}")
        return _TYPES[dtype], tensor.q_scale(), zero_point

    def _add_input(self, example: Any) -> object:
        try:
            if not isinstance(example, torch.Tensor):
                raise _UnsupportedError(f"it is a {type(example).__name__}, not a tensor")
            form = self._form(example, example.dtype)
        except _UnsupportedError as cause:
            self.inputs.append(((), FLOAT, 0.0, 0, False))
            return str(cause).encode()
        nhwc = bool(getattr(example, "nnapi_nhwc", False))
        self.inputs.append((tuple(example.shape), *form, nhwc))
        return _memory_format(example, nhwc)

    def _tensor(self, tensor: Any) -> object:
        dtype, rank = tensor.dtype, tensor.ndim
        if dtype is torch.float32 and 0 < rank <= _HIGHEST_RANK:
            array = _quick_view(tensor, _FLOAT32)
            if array is not None:
                return array, FLOAT, 0.0, 0, tensor
        if not rank and dtype not in _STORED_AS and not dtype.is_complex:
            return ..., torch_memory.as_array(tensor, pin=False).item(), 8 * dtype.itemsize
        form = self._form(tensor, torch.quint8 if dtype is torch.qint8 else dtype)
        if dtype in _STORED_AS and tensor.is_cpu:
            # int_repr() would copy, and slowly.
            layout = tensor.storage_offset(), tensor.shape or (1,), tensor.stride() or (1,)
            integers, numpy_type = _STORED_AS[dtype]
            if dtype not in self._lenses:
                self._lenses[dtype] = torch.empty(0, dtype=integers, device="cpu")
            lens = self._lenses[dtype].set_(tensor.untyped_storage(), *layout)
            array = _quick_view(lens, numpy_type)
            if array is not None:
                return array, *form, tensor
        array = np.atleast_1d(torch_memory.as_array(tensor, pin=False))
        is_view = torch_memory.is_viewable(tensor) and not tensor._is_zerotensor()
        return array, *form, tensor.detach() if is_view else torch.from_numpy(array)

    def _packed(self, packed: Any) -> object:
        """(weight, bias), and for a convolution the other arguments of aten::convolution."""
        kind = packed._type().name()
        if kind == "LinearPackedParamsBase":
            return tuple(map(self._record, packed.unpack()))
        if kind != "Conv2dPackedParamsBase":
            return ...
        # One call, where the methods would take seven.
        version, *state = packed.__getstate__()[0]
        if version != "2":
            raise _UnsupportedError(f"its packed parameters have the unknown version {version!r}")
        (options, weight), (bias,) = state
        _, *pairs, groups, is_transposed = options.tolist()
        stride, padding, dilation, output_padding = zip(pairs[::2], pairs[1::2], strict=True)
        tensors = self._record(weight), self._record(bias)
        return *tensors, stride, padding, dilation, is_transposed, output_padding, groups

    def _record(self, value: Any, depth: int = 0) -> object:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, (list, tuple)) and not depth:
            items = [item if type(item) is int else self._record(item, 1) for item in value]
            return ... if any(item is ... for item in items) else tuple(items)
        return self._packed(value) if isinstance(value, torch.ScriptObject) and not depth else ...

    def _constant(self, value: Any) -> object:
        try:
            return self._record(value)
        except (_UnsupportedError, UnreadableTensorError) as cause:
            return str(cause).encode()

    def _add_nodes(self, nodes: Iterable[Any]) -> None:
        slots, slot_of, values = self._slots, self._slots.__getitem__, self.values
        for node in nodes:
            kind = node.kind()
            if kind == "prim::Constant":
                output = node.output()
                slots[output] = len(values)
                values.append(self._constant(output.toIValue()))
                continue
            if kind == "prim::GetAttr" and node.input() in self._objects:
                attribute = getattr(self._objects[node.input()], node.s("name"))
                self._objects[node.output()] = attribute
                slots[node.output()] = self._new_slot(self._constant(attribute))
                continue
            # Counting is far cheaper than the C++ exception that ends node.inputs().
            read = _CONVOLUTION_ARGUMENTS if kind == "aten::_convolution" else node.inputsSize()
            wires = tuple(map(slot_of, map(node.inputsAt, range(read))))
            first, count = len(values), node.outputsSize()
            for index in range(count):
                slots[node.outputsAt(index)] = first + index
                values.append(...)
            self.nodes.append((kind, wires, first, count))
            self.origins.append(node)
            if kind == "prim::If":
                self._add_branches(node)

    def _add_branches(self, node: Any) -> None:
        place = len(self.nodes) - 1
        kind, wires, first, count = self.nodes[place]
        for block in node.blocks():
            start = len(self.nodes)
            self._add_nodes(_nodes_between(block.paramNode(), block.returnNode()))
            results = tuple(self._slots[value] for value in block.outputs())
            self.nodes.append(("prim::Yield", results, first, count))
            self.origins.append(node)
            wires += (self._new_slot(len(self.nodes) - start),)
        self.nodes[place] = kind, wires, first, count
