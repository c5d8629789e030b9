"""Lowers one call of the exported program: by a fix if one applies, and else by stock.

Either way the nodes then get the repairs that are the same for every operator.
"""

import collections
import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.onnx._internal.exporter import _core

from lowerkit import _C
from lowerkit.onnx._fixes import OPTIONAL, precision, switched_on
from lowerkit.onnx._fixes.element_types import T
from lowerkit.onnx._fixes.emitter import Emitter

_ROUNDING_OF_SIZES = (math.floor, math.ceil, math.trunc)
_AS_STRIDED = torch.ops.aten.as_strided.default


class RefusedCallError(NotImplementedError):
    """ONNX cannot express a call, and stock would write a wrong model for it."""


@functools.cache
def _fixes_by_operator() -> dict[str, list[tuple[int, str]]]:
    fixes = collections.defaultdict(list)
    for number, (name, operators, _) in enumerate(_C.fix_list()):
        for each in operators.split():
            fixes[each.removeprefix("aten::")].append((number, name))
    return dict(fixes)


def _name_of(target: Any) -> str:
    """As a fix lists it: "mean.dim", "prims::var" or "_operator::floordiv"."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target.name()).removeprefix("aten::")
    return f"{getattr(target, '__module__', '')}::{getattr(target, '__name__', '')}"


def has_fixes(target: Any) -> bool:
    return _name_of(target) in _fixes_by_operator()


def _parameters(target: Any, count: int) -> list[tuple[str, Any, bool, bool]]:
    """The name and default of each, whether it is a list, and whether it needs its keyword."""
    if not isinstance(target, torch._ops.OpOverload):
        return [(name, None, False, False) for name in ("self", "other", "third")[:count]]
    return [
        (each.name, each.default_value, "List[" in str(each.type), each.kwarg_only)
        for each in target._schema.arguments
    ]


def _place_in_source(node: Any) -> str:
    places = re.findall(r'File "(.*)", line (\d+).*\n?\s*(.*)', node.meta.get("stack_trace") or "")
    own = [place for place in places if "/torch/" not in place[0].replace("\\", "/")] or places
    return "{}:{}: {}".format(*own[-1]) if own else "an unknown line"


def _results(node: Any) -> list[Any]:
    value = node.meta.get("val")
    return list(value) if isinstance(value, list | tuple) else [value]


def _promoted_number(argument: Any) -> Any:
    """The Python number that type promotion has turned into this argument, or None."""
    is_promoted = getattr(argument, "target", None) is torch.ops.aten.scalar_tensor.default
    return argument.args[0] if is_promoted and isinstance(argument.args[0], int | float) else None


def _hint(size: Any) -> int | None:
    """What a size was in the traced call. One that depends on data has none."""
    hint: int | None = size if isinstance(size, int) else size.node.hint
    return hint


def _gap(tensor: Any, order: Sequence[int]) -> Any:
    """With the axes in this order: how many elements come before the first gap, or None."""
    step = 1
    for axis in reversed(order):
        size, stride = tensor.shape[axis], tensor.stride(axis)
        if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
            return step
        step = step * size
    return None


def _is_fraction(argument: Any) -> bool:
    return isinstance(argument, torch.fx.Node) and type(argument.meta.get("val")) is torch.SymFloat


def _element_type(result: Any) -> Any:
    is_real = isinstance(result, torch.Tensor) and not result.is_complex()
    return _core.torch_dtype_to_onnx_dtype(result.dtype) if is_real else None


@functools.cache
def _is_inlinable(lowering: Any) -> bool:
    """Whether it is a function of ONNX's without control flow, whose Python can be run as well."""
    if not isinstance(lowering, onnxscript.OnnxFunction):
        return False
    if "==" in inspect.getsource(lowering.function):  # which Python would take for identity
        return False
    nodes = lowering.to_function_proto().node
    return not any(node.domain or node.op_type in ("If", "Loop", "SequenceMap") for node in nodes)


def _has_floats(function: Any) -> bool:
    """A function of ONNX's holds each number that it is written or called with in float32."""
    attributes = [each for node in function.to_function_proto().node for each in node.attribute]
    return any(each.type == each.FLOAT or each.t.data_type == T.FLOAT for each in attributes)


class Call(Emitter):
    """`stock` is the exporter's lowering, or None if it has none."""

    def __init__(
        self, node: Any, stock: Any, opset: int, args: Any, kwargs: Any, recorder: Any
    ) -> None:
        super().__init__(recorder, opset)
        self._node, self._stock, self._args, self._kwargs = node, stock, args, kwargs
        self._parameters = _parameters(node.target, len(args))
        self._start = len(self.recorder.nodes)
        self.applied: list[str] = []

    def _arguments(self) -> dict[str, Any]:
        named = {}
        for index, (name, default, is_list, _) in enumerate(self._parameters):
            value = (
                self._args[index] if index < len(self._args) else self._kwargs.get(name, default)
            )
            if name == "dtype" and value == -1:
                value = None
            named[name] = [value] if is_list and isinstance(value, int) else value
        first = _results(self._node)[0] if _results(self._node) else None
        result = ir.Value(name="result")
        _core._set_shape_type(result, first, complex_to_float=True)
        return {**named, "op": _name_of(self._node.target), "result": result}

    def _exact_fraction(self, value: Any, source: Any) -> Any:
        """A float that is computed from sizes, rounded once, when a tensor meets it."""
        results = _results(self._node)
        if not (_is_fraction(source) and results and (dtype := _element_type(results[0]))):
            return value
        if (exact := precision.from_sizes(self, value)) is None:
            return value
        self.applied.append("double_precision")
        return self.cast(exact, T.DOUBLE if dtype == T.DOUBLE else T.FLOAT)

    def lower(self, quick_stock: Any) -> Any:
        """`quick_stock` is the lowering for a call that no fix changes."""
        self._args = list(map(self._exact_fraction, self._args, self._node.args))
        if (made := self._by_fix()) is not None:
            return self._finished(self._as_new(made))
        if self._stock is None:
            raise self.refusal("no lowering takes these arguments")
        lowering = self._stock if self.applied else quick_stock
        is_inlined = self._hides_a_fault(self._args, self._kwargs)
        return self._finished(
            self._by_stock(None if is_inlined else lowering, self._args, self._kwargs)
        )

    def _by_fix(self) -> Any:
        fixes = _fixes_by_operator().get(_name_of(self._node.target), ())
        arguments = self._arguments() if fixes else {}
        for number, name in fixes:
            is_off = name in OPTIONAL and name not in switched_on
            if not is_off and (made := _C.fix_apply(number, self, arguments)) is not None:
                self.applied.append(name)
                return made
        return None

    def _hides_a_fault(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether stock's lowering is a function of ONNX's whose nodes need a repair."""
        given = [*args, *kwargs.values()]
        types = set(map(self.type, given))
        if types <= {None, T.FLOAT} or not _is_inlinable(self._stock):
            return False
        if T.DOUBLE in types and (float in map(type, given) or _has_floats(self._stock)):
            self.applied.append("double_precision")
            return True
        scratch = type(self.recorder)(self.recorder.opset, {})
        trial = Call(self._node, self._stock, self.opset(), args, kwargs, scratch)
        with onnxscript.evaluator.default_as(scratch):
            trial._by_stock(None, args, kwargs)
        for node in scratch.nodes:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
        return bool(trial.applied)

    def _as_new(self, made: Any) -> Any:
        """The exporter renames a result, so it must not be an input, or come twice."""
        is_list = isinstance(made, list | tuple)
        nodes = (node for node in self.recorder.nodes[self._start :] if node.op_type != "Constant")
        unclaimed, results = {value for node in nodes for value in node.outputs}, []
        for value in made if is_list else [made]:
            results.append(value if value in unclaimed else self.op("Identity", value))
            unclaimed.discard(value)
        return results if is_list else results[0]

    def _by_stock(self, lowering: Any, args: Any, kwargs: Any) -> Any:
        """Without a lowering, the nodes of stock's function go into the graph themselves."""
        start = len(self.recorder.nodes)
        made = (lowering or self._stock.function)(*args, **kwargs)
        nodes, self.recorder.nodes[start:] = self.recorder.nodes[start:], []
        is_list = isinstance(made, Sequence)
        results = list(made) if is_list else [made]
        needed = {x for at, x in enumerate(results) if not is_list or self.is_used(at)}
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
        replaced: dict[Any, Any] = {}
        for node in nodes:
            for index, value in enumerate(node.inputs):
                if value in replaced:
                    node.replace_input_with(index, replaced[value])
            if needed.isdisjoint(node.outputs):
                self.recorder.nodes.append(node)
                continue
            if lowering is None:
                self._type_numbers(node)
            replaced.update(self._repair(node))
        results = [replaced.get(result, result) for result in results]
        return type(made)(results) if is_list else results[0]

    def _type_numbers(self, node: Any) -> None:
        """In a function of ONNX's, a Python number takes the type of the operand beside it."""
        signature, numbers = self.types.signature(node), set(self.recorder.constant_farm.values())
        for index, value in enumerate(node.inputs if signature else ()):
            assert signature is not None
            beside = (
                self.type(other)
                for at, other in enumerate(node.inputs)
                if other not in numbers and signature.input(at) == signature.input(index)
            )
            if value in numbers and (dtype := next(filter(None, beside), None)):
                node.replace_input_with(index, self._retyped(value, dtype))

    def _repair(self, node: Any) -> dict[Any, Any]:
        """Adds a node of stock's. Returns the values that take the place of its outputs."""
        rounds_a_size = self._node.target in _ROUNDING_OF_SIZES
        if precision.mend_input(self, node, rounds_a_size=rounds_a_size):
            self.applied.append("double_precision")
        if self.types.widen_draw(node) or self.types.changes(node):
            self.applied.append("operator_types")
        results = self.append(node, is_stocks=True)
        return {old: new for old, new in zip(node.outputs, results, strict=True) if old is not new}

    def _finished(self, made: Any) -> Any:
        """Casts each result to torch's type."""
        is_list = isinstance(made, Sequence)
        if not is_list and isinstance(self._node.meta.get("val"), list | tuple):
            return made  # a sequence
        results = list(made) if is_list else [made]
        for at, (value, wanted) in enumerate(zip(results, _results(self._node), strict=False)):
            dtype, found = _element_type(wanted), self.type(value)
            if dtype and found and dtype != found and (not is_list or self.is_used(at)):
                results[at] = self.cast(value, dtype)
                self.applied += [] if self.applied else ["result_type"]
        return type(made)(results) if is_list else results[0]

    def refusal(self, cause: str) -> Exception:
        node = self._node
        return RefusedCallError(
            f"cannot export the node {node.name!r} ({node.target}): {cause}. "
            f"It comes from {_place_in_source(node)}"
        )

    def body_name(self) -> str:
        return f"{self._node.name}_body"

    # ---- More helpers that rules call

    def stock(self, *first: Any) -> Any:
        """Stock's lowering, with these in place of the first arguments."""
        args, kwargs = list(self._args), dict(self._kwargs)
        for index, (value, (name, _, _, by_keyword)) in enumerate(
            zip(first, self._parameters, strict=False)
        ):
            if by_keyword:
                kwargs[name] = -1 if name == "dtype" and value is None else value
            else:
                args[index : index + 1] = [value]
                kwargs.pop(name, None)
        return self._by_stock(None if _is_inlinable(self._stock) else self._stock, args, kwargs)

    def relower(self, first: Any) -> Any:
        """The call with another first argument, for which another fix may apply."""
        args = [first, *self._args[1:]]
        inner = Call(self._node, self._stock, self.opset(), args, self._kwargs, self.recorder)
        made = inner._by_fix()
        self.applied += inner.applied
        return self.stock(first) if made is None else made

    def is_stock_from(self, package: str) -> bool:
        """Newer releases of torch bring lowerings of their own, in place of onnxscript's."""
        return bool(self._stock.__module__.startswith(package))

    def traced_size(self, index: int, axis: int) -> int | None:
        return _hint(self._node.args[index].meta["val"].shape[axis])

    @functools.cached_property
    def _used(self) -> set[int] | None:
        """The results that something reads, or None if it takes them all together."""
        users = self._node.users
        if any(user.target is not operator.getitem for user in users):
            return None
        return {user.args[1] for user in users if user.users}

    def is_used(self, index: int) -> bool:
        """Whether anything reads this one of the call's results."""
        return self._used is None or index in self._used

    def promoted_number(self, index: int) -> Any:
        return _promoted_number(self._node.args[index])

    def _offset(self, tensor: Any) -> Any:
        """Where the input of `as_strided` starts, counted as that call counts."""
        return 0 if self._arguments()["storage_offset"] is None else tensor.storage_offset()

    def memory_order(self, index: int) -> list[Any] | None:
        """An argument's axes from the widest stride down, and its offset, if it has no gaps."""
        tensor = self._node.args[index].meta["val"]
        order = sorted(range(tensor.dim()), key=lambda axis: -(_hint(tensor.stride(axis)) or 0))
        offset = self._offset(tensor)
        return [order, offset] if isinstance(offset, int) and _gap(tensor, order) is None else None

    def starts_its_memory_in_order(self, index: int) -> bool:
        """Whether an argument's elements lie in order, as far as `as_strided` reads them."""
        tensor, [result] = self._node.args[index].meta["val"], _results(self._node)
        if statically_known_true(tensor.numel() == 0):
            return True
        steps = zip(result.shape, result.stride(), strict=True)
        last = result.storage_offset() - tensor.storage_offset()
        last += sum((size - 1) * stride for size, stride in steps)
        gap = _gap(tensor, range(tensor.dim()))
        is_in_order = gap is None or statically_known_true(last < gap)
        return bool(is_in_order and statically_known_true(self._offset(tensor) == 0))

    def result_count(self) -> int:
        return len(_results(self._node))

    def may_be_negative(self, index: int) -> bool:
        """Of an argument that is a size or a number. An axis is taken to have an element."""
        argument = self._node.args[index]
        value = argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument
        if not isinstance(value, torch.SymInt):
            return not isinstance(value, int) or value < 0
        env, expression = value.node.shape_env, value.node.expr
        ranges = {symbol: env.var_to_range[symbol] for symbol in expression.free_symbols}
        for symbol, known in ranges.items():
            if known.lower == 0 < known.upper and not env.is_unbacked_symint(symbol):
                ranges[symbol] = type(known)(1, known.upper)
        return bool(torch.utils._sympy.value_ranges.bound_sympy(expression, ranges).lower < 0)


def _kind(argument: Any) -> Any:
    """All that a guard or a repair can see of an argument."""
    if isinstance(argument, ir.Value):
        shape = argument.shape
        return argument.type, None if shape is None else shape.dims
    if isinstance(argument, list | tuple):
        return tuple(map(_kind, argument))
    return type(argument), argument


class Calls:
    """Those of one export. It remembers the kinds of call that stock gets right."""

    def __init__(self, count: Callable[[str], None]) -> None:
        self._count = count
        self._right: set[Any] = set()

    def lowering(self, node: Any, quick_stock: Any, registry: Any) -> Any:
        """What the exporter calls in place of the lowering that it has found."""
        metas = [meta for meta in registry.get_decomps(node.target) if not meta.is_complex]
        if any(meta.is_custom for meta in metas) or not (metas or has_fixes(node.target)):
            return quick_stock
        is_complex = any(
            getattr(source.meta.get("val"), "dtype", torch.bool).is_complex
            for source in node.all_input_nodes
        )
        if is_complex or isinstance(node.target, torch._ops.HigherOrderOperator):
            return quick_stock
        stock = metas[0].onnx_function if metas else None
        return _Mended(self, node, stock, quick_stock, registry.opset_version)

    def lower(self, mended: "_Mended", args: Any, kwargs: dict[str, Any]) -> Any:
        node = mended.node
        # The key leaves out what a size was computed from, which results are used, and strides.
        is_remembered = (
            isinstance(node.meta.get("val"), torch.Tensor) and node.target is not _AS_STRIDED
        )
        is_remembered &= not any(map(_is_fraction, node.args))
        numbers = map(_promoted_number, node.all_input_nodes)
        key = node.target, _kind(args), *kwargs, _kind(tuple(kwargs.values())), *numbers
        if is_remembered and key in self._right:
            return mended.quick_stock(*args, **kwargs)
        call = Call(node, mended.stock, mended.opset, args, kwargs, _core.current_tracer)
        made = call.lower(mended.quick_stock)
        for name in dict.fromkeys(call.applied):
            switched_on.get(name, self._count)(name)
        if is_remembered and not call.applied:
            self._right.add(key)
        return made


class _Mended:
    def __init__(self, calls: Calls, node: Any, stock: Any, quick_stock: Any, opset: int) -> None:
        self._calls, self.node, self.opset = calls, node, opset
        self.stock, self.quick_stock = stock, quick_stock

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._calls.lower(self, args, kwargs)

    def __repr__(self) -> str:
        return repr(self.stock or self.node.target)  # the exporter's errors name it
