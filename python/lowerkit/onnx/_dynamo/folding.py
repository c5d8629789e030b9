"""Folds each distinct node once. A repeat gets the types, shapes and replacement that it got.

For a node, stock infers shapes, runs the operator's partial evaluator, and computes the result if
every input is constant. All that these steps read is in the node's key, except the data of large
constants. A node whose fate may rest on that data gets only its types and shapes from the table.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.optimizer import _constant_folding as stock

from lowerkit import _C
from lowerkit._tracing.unrepeatable import Notices, UnrepeatableError
from lowerkit.onnx._dynamo import ir_edits, ir_objects
from lowerkit.onnx._dynamo.ir_objects import (
    Recipe,
    Shape,
    Value,
    new_shape,
    new_tensor,
    new_type,
)

# Shape inference reads the data of constants of up to this many elements.
_SMALL = 20
_node_key = functools.partial(_C.ir_node_key, ir_objects.HOST, _SMALL)
_FOLDED_FROM = stock.FOLDED_FROM_KEY

# The partial evaluators that read nothing but the node and its operands. Each has the input whose
# data it may read even if that is large.
EVALUATORS = {
    **dict.fromkeys(["abs", "add", "cast", "cast_like", "concat", "identity", "reshape"]),
    **dict.fromkeys(["shape", "size", "squeeze"]),
    **dict.fromkeys(["dropout", "expand", "gather"], 1),
}

# Stock computes these if their inputs are constant, with other random numbers each time.
_RANDOM = ("Bernoulli", "Dropout")

_LISTED = {
    "value_int": (np.int64, ir.DataType.INT64),
    "value_ints": (np.int64, ir.DataType.INT64),
    "value_float": (np.float32, ir.DataType.FLOAT),
    "value_floats": (np.float32, ir.DataType.FLOAT),
}
# In place of a shape or a dtype: it stays as it is, or it becomes the very object of the output.
_KEPT, _OUTPUTS = object(), object()


def note_constant(node: Any) -> bool:
    """Gives the output of a Constant node its tensor, if the node is of a common form."""
    attributes, outputs = node._attributes.data, node._outputs
    if node._domain or len(attributes) != 1 or len(outputs) != 1:
        return False
    [(name, attribute)], [output] = attributes.items(), outputs
    tensor = attribute._value
    if name in _LISTED and tensor is not None:
        element, dtype = _LISTED[name]
        tensor = new_tensor(np.array(tensor, element), dtype, output._name)
    elif name != "value" or type(tensor) is not ir_objects.Tensor:
        return False
    output._const_value, output._shape = tensor, tensor._shape
    if output._type is None:
        output._type = new_type(tensor._dtype)
    else:
        output._type.dtype = tensor._dtype
    return True


@dataclasses.dataclass(slots=True)
class _Outcome:
    outputs: list[tuple[int, Any, Any]]  # an index, and the shape and dtype that it gets, or _KEPT
    is_partial: bool = False  # stock must still do all but shape inference
    symbol: Any = None  # a shape that the output's data is known to be
    passes_on: tuple[Any, Any] | None = None  # the shape and dtype that an Identity's input gets
    recipe: Recipe | None = None
    result: int = 0  # the number of the recipe's value that replaces the output
    folded: tuple[Any, Any] | None = None  # the array and dtype of an initializer that does so


class Tables(dict[tuple[Any, ...], dict[bytes, _Outcome | str]]):
    """By settings and key, an outcome or the reason why there is none."""


def is_stocks(folder: Any) -> bool:
    """Whether the pass has stock's class, methods and `should_fold`."""
    home = getattr(folder.should_fold, "__globals__", {}).get("__name__", "")
    kind = type(folder)
    is_plain = kind is stock.FoldConstantsPass and vars(folder).keys().isdisjoint(vars(kind))
    return is_plain and home.startswith("onnxscript.optimizer.")


def _is_not_ours(evaluator: Any) -> bool:
    """The guard that `onnx_fixes` puts around an evaluator reads no more than it does."""
    return not getattr(evaluator, "__globals__", {}).get("__name__", "").startswith("lowerkit.")


def _settings(folder: Any, model: Any) -> tuple[Any, ...]:
    """All that an outcome depends on, apart from the node."""
    evaluators = stock.registry.op_evaluators.items()
    return (
        (folder.shape_inference, folder.input_size_limit, folder.output_size_limit),
        tuple(model.opset_imports.items()),
        tuple((op, e.function, e.min_version, e.max_version) for op, es in evaluators for e in es),
        tuple(stock.DEFAULT_CONSTANT_FOLD_BLACKLIST),
    )


class Folding:
    """One run of stock's pass over a model. `visit` stands in for the pass's `visit_node`."""

    def __init__(
        self,
        folder: Any,
        model: Any,
        tables: Tables,
        replayed: Callable[[], None],
        declined: Callable[[str], None],
    ) -> None:
        self._folder, self._replayed, self._declined = folder, replayed, declined
        self._known = tables.setdefault(_settings(folder, model), {})
        self._visit_by_stock = functools.partial(type(folder).visit_node, folder)
        self._are_constants_plain = not stock.registry.op_evaluators.get(("", "Constant"))

    def visit(self, node: Any, root: Any) -> None:
        if node._op_type == "Constant" and self._are_constants_plain and note_constant(node):
            return
        symbols = self._folder._state._sym_value_map
        key = _node_key(node, symbols)
        if key is None and self._skip_identities(node, symbols):
            key = _node_key(node, symbols)
        outcome = self._known.get(key) if key else "the node has a subgraph or a rare operand"
        if root is not node._graph:
            outcome = "the node is in a function"
        if type(outcome) is not _Outcome:
            if isinstance(outcome, str):
                self._declined(outcome)
                self._visit_by_stock(node, root)
            elif key:
                self._record(node, root, key)
            return

        self._replayed()
        outputs = node._outputs
        for index, shape, dtype in outcome.outputs:
            output = outputs[index]
            if shape is not _KEPT:
                output._shape = None if shape is None else new_shape(*shape)
            if dtype is not _KEPT:
                output._type = None if dtype is None else new_type(dtype)
        if outcome.symbol is not None:
            symbols[outputs[0]] = outcome.symbol
        if outcome.passes_on is not None:
            (shape, dtype), output = outcome.passes_on, outputs[0]
            symbols[output] = source = node._inputs[0]
            if shape is not _KEPT:
                source._shape = output._shape if shape is _OUTPUTS else new_shape(*shape)
            if dtype is not _KEPT:
                source._type = output._type
        if outcome.recipe is not None:
            values, nodes = [*node._inputs], list[Any]()
            outcome.recipe.make(values, nodes)
            self._replace(node, nodes, values[outcome.result])
        elif outcome.folded is not None:
            (array, dtype), name = outcome.folded, outputs[0]._name
            tensor = new_tensor(array.copy(), dtype, name)
            initializer = ir_objects.new_value(Value, name, tensor._shape, new_type(dtype))
            initializer._const_value = tensor
            ir_edits.add_initializer(root, initializer)
            self._replace(node, [], initializer)
        elif outcome.is_partial:
            folder = self._folder
            infers, folder.shape_inference = folder.shape_inference, False
            try:
                self._visit_by_stock(node, root)
            finally:
                folder.shape_inference = infers

    def _skip_identities(self, node: Any, symbols: dict[Any, Any]) -> bool:
        """Stock's first step: an input known to equal an earlier value becomes that one."""
        equal = []
        for index, value in enumerate(node._inputs):
            symbol = symbols.get(value)
            if symbol is not None and type(symbol) is not Shape:
                further = None if type(symbol) is list else symbols.get(symbol)
                if type(symbol) is list or not (further is None or type(further) is Shape):
                    return False  # stock would take a second step, if it got the node after all
                equal.append((index, symbol))
        for index, symbol in equal:
            ir_edits.replace_input(node, index, symbol)
            self._folder._modified = True
        return bool(equal)

    def _replace(self, node: Any, nodes: list[Any], new: Any) -> None:
        [old], graph, inputs = node._outputs, node._graph, node._inputs
        if old._is_graph_output or old._const_value is not None:
            self._folder.replace_node(node, stock.Replacement([new], nodes), graph)
            return
        sources = set()
        for value in inputs:
            if value is not None:
                sources.add(value._name)
                if value._metadata is not None:
                    sources.update(value._metadata.data.get(_FOLDED_FROM, ()))
        new._metadata = ir_objects.new_meta({_FOLDED_FROM: sources})
        new._metadata_props = {_FOLDED_FROM: repr(sorted(sources))}
        new._name = old._name
        if old._type is not None:
            new._type = old._type
        if old._shape is not None:
            new._shape = old._shape
        ir_edits.replace_uses(old, new)
        if nodes:
            ir_edits.insert_after(node, nodes)
        ir_edits.remove(node)
        for value in inputs:
            if value is not None and value._is_initializer:
                ir_edits.drop_if_unused(value)
        self._folder._modified = True

    def _record(self, node: Any, root: Any, key: bytes) -> None:
        """Lets stock deal with the node, and remembers what it did."""
        values = [value for value in (*node._outputs, *node._inputs) if value is not None]
        before = {id(value): (value._shape, value._type) for value in values}
        with Notices() as notices:
            replacement = self._folder.process_node(node, is_function=False)
        try:
            self._known[key] = self._outcome(node, before, replacement, bool(notices.count))
        except UnrepeatableError as error:
            self._known[key] = str(error)
            self._declined(str(error))
        if replacement is not None:
            self._folder.replace_node(node, replacement, root)

    def _outcome(
        self, node: Any, before: dict[int, Any], replacement: Any, has_spoken: bool
    ) -> _Outcome:
        """`before` has the shape and the type that each operand had, by its id."""

        def changes(value: Any) -> tuple[Any, Any]:
            shape, type_ = before[id(value)]
            return (
                _KEPT if value._shape is shape else ir_objects.shape_parts(value._shape),
                _KEPT if value._type is type_ else ir_objects.dtype_of(value._type),
            )

        version = self._folder._opset_imports.get(node.domain, 0)
        found = stock.registry.lookup_evaluators(node.domain, node.op_type, version)
        evaluators = [inspect.unwrap(each, stop=_is_not_ours) for each in found]
        names = [getattr(evaluator, "__name__", "") for evaluator in evaluators]
        if [getattr(stock, name, None) for name in names] != evaluators:
            raise UnrepeatableError("the operator has a custom evaluator")
        outputs = [(index, *changes(value)) for index, value in enumerate(node._outputs)]
        tensors = [None if value is None else value._const_value for value in node._inputs]
        small = min(_SMALL, self._folder.input_size_limit)
        large = {i for i, t in enumerate(tensors) if t is not None and t.size > small}
        partial = _Outcome(outputs, is_partial=True)
        if has_spoken or any(n not in EVALUATORS or EVALUATORS[n] in large for n in names):
            return partial

        outcome, symbols = _Outcome(outputs), self._folder._state._sym_value_map
        symbol = symbols.get(node._outputs[0]) if node._outputs else None
        is_constant = all(v is None or v._const_value is not None for v in node._inputs)
        if symbol is None or type(symbol) is Shape:
            outcome.symbol = symbol
        else:  # an Identity, which gives its input what is known of its output
            is_shared = symbol._shape is node._outputs[0]._shape
            is_new = symbol._shape is not before[id(symbol)][0]
            shape, dtype = changes(symbol) if not (is_new and is_shared) else (_OUTPUTS, None)
            outcome.passes_on = shape, _KEPT if symbol._type is before[id(symbol)][1] else dtype
        if replacement is None:
            return partial if is_constant else outcome
        if len(node._outputs) != 1:
            return partial
        try:
            [new], most = replacement.new_outputs, self._folder.output_size_limit
            if replacement.new_nodes:
                outcome.recipe = Recipe(replacement.new_nodes, node._inputs, ())
                [outcome.result] = outcome.recipe.numbers_of([new])
            elif large or node.op_type in _RANDOM or new._const_value.size > most:
                return partial
            else:
                outcome.folded = ir_objects.array_of(new._const_value), new._const_value._dtype
        except UnrepeatableError:
            return partial
        return outcome
