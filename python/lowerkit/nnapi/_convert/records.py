"""Walks a frozen TorchScript graph into the plain records that C lowers.

Each value of the graph has a slot, which holds one of:

    None, a bool, an int, a float or a str
    ...                                        computed by a node, or of no use to us
    bytes                                      why NNAPI cannot hold this constant
    (..., number, bits of its dtype)           a tensor of rank 0
    (array, type, scale, zero point, tensor)   any other tensor; the array shows its memory,
                                               and a memory format may follow
    a tuple of the above                       a list, or packed quantized parameters

The slot of an input holds its memory format, or why NNAPI cannot take it.
"""

import collections
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lowerkit._weights import torch_memory
from lowerkit.errors import UnreadableTensorError
from lowerkit.nnapi._codes import FLOAT, INT, QUANT8, QUANT16
from lowerkit.nnapi._convert.rounding import step_starts

_HIGHEST_RANK = 4
_CONVOLUTION_ARGUMENTS = 9  # the rest are hints for cuDNN
_FORMAT_UNKNOWN, _CONTIGUOUS, _CHANNELS_LAST, _EXACT = 0, 1, 2, 4  # nn_memory_format
_PLAIN = frozenset([type(None), bool, int, float, str])
_TYPES = {torch.float32: FLOAT, torch.int32: INT, torch.quint8: QUANT8, torch.qint32: INT}
_STORED_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_TO_NUMBER = frozenset(["aten::FloatImplicit", "aten::IntImplicit", "aten::ScalarImplicit"])
_Node = torch._C.Node

InputRecord = tuple[tuple[int, ...], int, float, int, bool]
NodeRecord = tuple[str, tuple[int, ...], tuple[int, ...]]


class _UnsupportedError(Exception):
    pass


def _dense_view(tensor: Any) -> NDArray[Any] | None:
    """A quick view of a contiguous or channels-last weight, as nearly all are. Otherwise None."""
    if type(tensor) not in torch_memory.PLAIN_CLASSES or tensor.layout is not torch.strided:
        return None
    if tensor.is_contiguous():
        return torch_memory.try_permute(tensor, None, pin=False)
    if not tensor.is_contiguous(memory_format=torch.channels_last):
        return None
    array = torch_memory.try_permute(tensor, (0, 2, 3, 1), pin=False)
    return None if array is None else array.transpose(0, 3, 1, 2)


def _boxed(tensor: Any) -> object:
    return ..., torch_memory.as_array(tensor, pin=False).item(), 8 * tensor.dtype.itemsize


def _exact_format(image: Any) -> int:
    """An image's memory format, if its strides are a new tensor's, on axes of size 1 too."""
    (_, channels, height, width), strides = image.shape, image.stride()
    if strides == (channels * height * width, height * width, width, 1):
        return _CONTIGUOUS | _EXACT
    is_exact = strides == (height * width * channels, 1, width * channels, channels)
    return _CHANNELS_LAST | _EXACT if is_exact else _FORMAT_UNKNOWN


def _memory_format(example: Any, nhwc: bool) -> int:
    """An example's memory format, from its strides. For an empty one, `nhwc` decides too."""
    if example.ndim != _HIGHEST_RANK or example.layout is not torch.strided:
        return _FORMAT_UNKNOWN
    is_channels_last = example.is_contiguous(memory_format=torch.channels_last)
    if not example.numel():
        return _CHANNELS_LAST if nhwc or is_channels_last else _CONTIGUOUS
    if example.is_contiguous():
        return _exact_format(example) or _CONTIGUOUS
    return (_exact_format(example) or _CHANNELS_LAST) if is_channels_last else _FORMAT_UNKNOWN


def _repeating_append(loop: Any) -> Any:
    """The body of `[item for _ in range(count)]`, as in a scripted interpolate(), or else None."""
    (block,) = loop.blocks()
    append, proceeds = block.returnNode().prev(), loop.inputsAt(1)
    is_repeat = (
        append.kind() == "aten::append"
        and append.prev() is block.paramNode()
        and append.inputsAt(1).node() is not block.paramNode()
        and append.inputsAt(0).node() is loop.prev()
        and (loop.prev().kind(), loop.prev().inputsSize()) == ("prim::ListConstruct", 0)
        and list(block.outputs()) == [proceeds]
        and proceeds.toIValue() is True
    )
    return append if is_repeat else None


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
    """The records of one graph, which `walk` fills.

    torch makes a Python object for each node and value that we touch, and enters it in one large
    table. To keep few alive, and so in the processor's cache, the walk goes backwards and forgets
    a value at the node that makes it.
    """

    def __init__(
        self, use_int16: bool, *, exact_quantize: bool = False, keeps_origins: bool = False
    ) -> None:
        self.values: list[object] = []
        self.inputs: list[InputRecord] = []
        self.nodes: list[NodeRecord] = []
        self.origins: list[Any] = []  # the graph's node for each of `nodes`, if they are kept
        self._use_int16, self._keeps_origins = use_int16, keeps_origins
        self._exact_quantize = exact_quantize
        self._next_slot = itertools.count().__next__
        self._slots: dict[Any, int] = collections.defaultdict(self._next_slot)
        self._known: dict[int, object] = {}
        self._objects: dict[Any, Any] = {}
        self._lenses: dict[Any, Any] = {}  # plain tensors, to be pointed at quantized ones

    def walk(self, module: Any, graph: Any, examples: Iterable[Any]) -> int:
        """Returns the slot of the graph's result."""
        start, end = graph.param_node(), graph.return_node()
        self._objects[start.outputsAt(0)] = module
        for index, example in enumerate(examples, 1):
            self._known[self._slots[start.outputsAt(index)]] = self._add_input(example)
        result = self._slots[end.input()]
        self._add_nodes_between(start, end)
        self.nodes.reverse()
        self.origins.reverse()
        self.values = [...] * self._next_slot()
        for slot, value in self._known.items():
            self.values[slot] = value
        return result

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
            if example.is_nested:
                raise _UnsupportedError("it is a nested tensor, which has no single shape")
            form = self._form(example, example.dtype)
        except _UnsupportedError as cause:
            self.inputs.append(((), FLOAT, 0.0, 0, False))
            return str(cause).encode()
        nhwc = bool(getattr(example, "nnapi_nhwc", False))
        self.inputs.append((tuple(example.shape), *form, nhwc))
        return _memory_format(example, nhwc)

    def _integers_of(self, tensor: Any) -> Any:
        """Views a quantized tensor's integers, until the next call. int_repr() would copy them."""
        dtype = _STORED_AS[tensor.dtype]
        if dtype not in self._lenses:
            self._lenses[dtype] = torch.empty(0, dtype=dtype, device="cpu")
        layout = tensor.storage_offset(), tensor.shape or (1,), tensor.stride() or (1,)
        return self._lenses[dtype].set_(tensor.untyped_storage(), *layout)

    def _tensor(self, tensor: Any) -> object:
        dtype, rank = tensor.dtype, tensor.ndim
        if dtype is torch.float32 and 0 < rank <= _HIGHEST_RANK:
            array = _dense_view(tensor)
            if array is not None:
                is_bare = type(tensor) is torch.Tensor and not tensor.requires_grad
                layout = _exact_format(tensor) if rank == _HIGHEST_RANK else _FORMAT_UNKNOWN
                return array, FLOAT, 0.0, 0, tensor if is_bare else tensor.detach(), layout
        if not rank and dtype not in _STORED_AS and not dtype.is_complex:
            return _boxed(tensor)
        form = self._form(tensor, torch.quint8 if dtype is torch.qint8 else dtype)
        if dtype in _STORED_AS and tensor.is_cpu:
            array = _dense_view(self._integers_of(tensor))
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
            return self._tensor(value) if type(value) is torch.Tensor else self._record(value)
        except (_UnsupportedError, UnreadableTensorError) as cause:
            return str(cause).encode()

    def _object(self, value: Any) -> Any:
        """The module, or what a chain of its attributes leads to. `...` for any other value."""
        if value not in self._objects:
            node = value.node()
            owner = self._object(node.input()) if node.kind() == "prim::GetAttr" else ...
            self._objects[value] = owner if owner is ... else getattr(owner, node.s("name"))
        return self._objects[value]

    def _add_nodes_between(self, first: Any, node: Any) -> None:
        # Unbound, since Python would make an object for each call of a bound method of torch's.
        previous, kind_of, output_of = _Node.prev, _Node.kind, _Node.output
        count_inputs, count_outputs = _Node.inputsSize, _Node.outputsSize
        value_of = torch._C.Value.toIValue
        slots, slot_of = self._slots, self._slots.__getitem__
        while (node := previous(node)) is not first:
            kind = kind_of(node)
            if kind == "prim::Constant":
                if (output := output_of(node)) in slots:
                    self._known[slots.pop(output)] = self._constant(value_of(output))
                continue
            if kind == "prim::GetAttr" and (found := self._object(node.output())) is not ...:
                self._known[self._retire(node.output())] = self._constant(found)
                continue
            # Counting is far cheaper than the C++ exception that ends node.inputs().
            count = count_outputs(node)
            if count == 1:
                outputs: tuple[int, ...] = (self._retire(output_of(node)),)
            else:
                outputs = tuple(map(self._retire, map(node.outputsAt, range(count))))
            count = _CONVOLUTION_ARGUMENTS if kind == "aten::_convolution" else count_inputs(node)
            inputs = tuple(map(slot_of, map(node.inputsAt, range(count))))
            if kind == "prim::If":
                inputs += self._add_branches(node, outputs)
            elif kind == "prim::Loop" and (append := _repeating_append(node)) is not None:
                kind, outputs = "prim::Repeat", (slots[append.inputsAt(0)],)
                inputs = slots[append.inputsAt(1)], inputs[0]
            elif kind == "aten::quantize_per_tensor" and self._exact_quantize:
                inputs += (self._slot_for(self._step_starts(node)),)
            elif kind in _TO_NUMBER and (number := self._lone_item(node.input())) is not None:
                inputs = (self._slot_for(number),)
            self.nodes.append((kind, inputs, outputs))
            if self._keeps_origins:
                self.origins.append(node)

    def _lone_item(self, value: Any) -> object:
        """The number in a constant of one element, like the scale of a quantized batch norm."""
        tensor = (
            value.toIValue() if value.node().kind() == "prim::Constant" else self._object(value)
        )
        if not isinstance(tensor, torch.Tensor) or tensor.numel() != 1:
            return None
        try:
            return None if tensor.is_quantized or tensor.is_complex() else _boxed(tensor)
        except UnreadableTensorError as cause:
            return str(cause).encode()

    def _step_starts(self, node: Any) -> object:
        grid = node.inputsAt(1).toIValue(), node.inputsAt(2).toIValue()
        try:
            return self._tensor(step_starts(float(grid[0]), int(grid[1])))
        except (TypeError, ValueError, RuntimeError):
            return b"exact_quantize needs a constant scale and zero point that suit quint8"

    def _slot_for(self, value: object) -> int:
        slot = self._next_slot()
        self._known[slot] = value
        return slot

    def _retire(self, value: Any) -> int:
        slot = self._slots.pop(value, None)
        return self._next_slot() if slot is None else slot

    def _add_branches(self, node: Any, outputs: tuple[int, ...]) -> tuple[int, ...]:
        """Returns a slot for each branch, which holds its length."""
        lengths: tuple[int, ...] = ()
        for block in reversed(list(node.blocks())):
            start = len(self.nodes)
            results = tuple(self._slots[value] for value in block.outputs())
            self.nodes.append(("prim::Yield", results, outputs))
            if self._keeps_origins:
                self.origins.append(node)
            self._add_nodes_between(block.paramNode(), block.returnNode())
            lengths = (self._slot_for(len(self.nodes) - start), *lengths)
        return lengths
