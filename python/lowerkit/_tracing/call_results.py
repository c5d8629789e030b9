"""The results of whole calls on fake tensors, for code that runs a graph again and again.

A result is kept with the call that made it. It stands for that call for as long as neither has
changed. docs/executorch.md says who may get it.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.sym_node import SymNode

from lowerkit._tracing.keys import key_writer
from lowerkit._tracing.layouts import is_overheard
from lowerkit._tracing.operators import is_composite, may_alias, without_scaling
from lowerkit._tracing.premises import Premises
from lowerkit._tracing.settings import is_autocast_on, kernel_switches
from lowerkit._tracing.sizes import SizeTable
from lowerkit._tracing.unrepeatable import Notices

_C = torch._C
_FAKE = _C._TorchDispatchModeKey.FAKE
_REAL = torch.Tensor, torch.nn.Parameter
_SEQUENCES = tuple, list
# Their fake kernels keep no state. TOSA's also check the specification that a partition is for.
_STATELESS = {"aten", "prims", "quantized_decomposed", "dim_order_ops", "torchao"}
_STATELESS_IN_A_GRAPH = {*_STATELESS, "tosa"}
# A tensor remembers the sizes that were read from its data, where a new one would get new symbols.
_MEMOS = [f"_{name}" for name in vars(FakeTensor) if name.endswith("_memo")]
_UNSTEADY = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
}


@functools.cache
def steady_namespace(op: Any) -> str | None:
    """An operator's namespace, if it makes tensors from its arguments' layouts alone."""
    schema = op._schema
    if schema.is_mutable or _UNSTEADY.intersection(op.tags):
        return None
    makes_tensors = schema.returns and all("Tensor" in str(each.type) for each in schema.returns)
    return op.namespace if makes_tensors else None


@functools.lru_cache(4096)
def _hold_on_arguments(target: Any) -> tuple[bool, bool]:
    """Whether a call may write to its arguments or read their data, and may give one back."""
    op: Any = target if type(target) is torch._ops.OpOverload else getattr(target, "_op", None)
    if type(op) is not torch._ops.OpOverload:
        return False, True
    is_unsteady = op._schema.is_mutable or not _UNSTEADY.isdisjoint(op.tags)
    return is_unsteady or op.namespace not in _STATELESS, may_alias(op)


def changed_results(graph: Graph) -> set[Node]:
    """The nodes whose results a later call may change, so that they cannot be borrowed.

    To read a size from a tensor's data changes it too: it remembers the symbol that it got.
    """
    changed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "call_function":
            changes, gives_back = _hold_on_arguments(node.target)
            if changes or node.meta.get("unbacked_bindings") or (gives_back and node in changed):
                changed.update(node._input_nodes)
    return changed


def _layout_for_real(item: Any) -> Any:
    """The fake mode reads no values of a real tensor that comes with fake ones."""
    if type(item) in _SEQUENCES:
        return [_layout_for_real(each) for each in item]
    if type(item) in _REAL and item.layout is torch.strided and not item.is_quantized:
        form = item.dtype, item.device, item.requires_grad, _C._dispatch_keys(item).raw_repr()
        return "real", id(item), item.shape, item.stride(), item.storage_offset(), *form
    return item


def _tensors_of(result: Any) -> Any:
    return result if type(result) in _SEQUENCES else (result,)


def _first_id(result: Any) -> int:
    return id(result[0] if type(result) in _SEQUENCES and result else result)


class _Known(NamedTuple):
    result: Any
    call: tuple[Any, ...]
    layout: bytes
    versions: list[int]
    viewed: list[Any] | None  # the operands, if the result shares memory with one


class CallResults:
    """One export's table."""

    def __init__(self) -> None:
        self._key_of = key_writer()
        self._premises: dict[Any, Premises] = {}
        self._by_call: dict[tuple[Any, ...], _Known] = {}
        self._by_tensor: dict[int, _Known] = {}

    def _call_of(self, op: Any, args: Any, kwargs: Any, sizes: SizeTable) -> tuple[Any, Any]:
        """All that the result depends on, and the tensors and sizes in the arguments."""
        mode: Any = _C._get_dispatch_mode(_FAKE)
        is_alone = mode is not None and _C._len_torch_dispatch_stack() == 1 and not is_overheard()
        if not is_alone or is_autocast_on() or torch.is_inference_mode_enabled():
            return None, None
        args = without_scaling(op, args)
        arguments, operands = self._key_of((args, kwargs), None, None)
        if arguments is None and type(operands[0]) in _REAL:
            arguments, operands = self._key_of((_layout_for_real(args), kwargs), None, None)
            if FakeTensor not in map(type, operands):
                arguments = None
        if arguments is None or mode.propagate_real_tensors:
            return None, None
        premises = 0
        if SymNode in map(type, operands):
            if mode not in self._premises:
                self._premises[mode] = Premises(mode.shape_env, sizes)
            premises = self._premises[mode].of(arguments, operands)
        excluded = _C._dispatch_tls_local_exclude_set().raw_repr()
        settings = mode.allow_non_fake_inputs, _C.is_grad_enabled(), torch.get_default_dtype()
        switches = is_composite(op) and kernel_switches()
        return (arguments, id(op), mode, premises, excluded, settings, switches), operands

    def _is_intact(self, known: _Known) -> bool:
        tensors = _tensors_of(known.result)
        is_unwritten = [tensor._version for tensor in tensors] == known.versions
        if any(vars(tensor).get(memo) is not None for tensor in tensors for memo in _MEMOS):
            return False
        return is_unwritten and self._key_of(tensors, None, None)[0] == known.layout

    def _compute(self, op: Any, args: Any, kwargs: Any, sizes: SizeTable) -> Any:
        misses = FakeTensorMode.cache_misses
        with Notices() as notices:
            result = op(*args, **kwargs)
        tensors = _tensors_of(result)
        if notices.count or not tensors or any(type(each) is not FakeTensor for each in tensors):
            return result
        # From its cache, torch gives a symbolic storage size in another form.
        is_symbolic = any(each._has_symbolic_sizes_strides for each in tensors)
        if is_symbolic and FakeTensorMode.cache_misses != misses:
            return result
        # The guards that the call has added are now among its premises.
        call, operands = self._call_of(op, args, kwargs, sizes)
        layout = self._key_of(tensors, None, None)[0]
        if call is not None and layout is not None:
            memory = {_C._storage_id(each) for each in operands if type(each) is FakeTensor}
            is_view = not memory.isdisjoint(map(_C._storage_id, tensors))
            versions = [tensor._version for tensor in tensors]
            kept = result.copy() if type(result) is list else result
            known = _Known(kept, call, layout, versions, operands if is_view else None)
            self._by_call[call] = self._by_tensor[id(tensors[0])] = known
        return result

    def give_away(self, tensors: Iterable[Any]) -> None:
        """A subgraph keeps these as its inputs, so their nodes must get new ones next time."""
        for tensor in tensors:
            self._by_tensor.pop(id(tensor), None)

    def borrow(self, op: Any, args: Any, kwargs: Any, sizes: SizeTable) -> Any:
        """A result that the caller will neither change nor keep."""
        if steady_namespace(op) not in _STATELESS:
            return op(*args, **kwargs)
        call, _ = self._call_of(op, args, kwargs, sizes)
        if call is None:
            return op(*args, **kwargs)
        known = self._by_call.get(call)
        if known is not None and self._is_intact(known):
            return known.result
        return self._compute(op, args, kwargs, sizes)

    def renew(
        self, op: Any, args: Any, kwargs: Any, sizes: SizeTable, old: Any, taken: set[int]
    ) -> tuple[Any, bool]:
        """A node's result, which is its old one if that still holds, and whether it is.

        `taken` has the ids of the graph's inputs, and of the results that other nodes have got.
        """
        if steady_namespace(op) not in _STATELESS_IN_A_GRAPH:
            return op(*args, **kwargs), False
        first = _first_id(old)
        known = self._by_tensor.get(first)
        if known is not None and first not in taken:
            call, operands = self._call_of(op, args, kwargs, sizes)
            is_same = known.viewed is None or all(map(operator.is_, known.viewed, operands or ()))
            if call == known.call and is_same and self._is_intact(known):
                taken.add(first)
                return known.result.copy() if type(known.result) is list else known.result, True
        result = self._compute(op, args, kwargs, sizes)
        taken.add(_first_id(result))
        return result, False
