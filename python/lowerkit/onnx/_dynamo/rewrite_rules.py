"""Tries a rule of onnxscript's optimizer only where it could match.

The optimizer tries every rule on every node. It sets up a match before it looks at the operator,
and for a pattern with several outputs it first indexes the whole graph. The tests here only rule
matches out. Stock's matcher still finds and checks each one.
"""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import _matcher, _pattern_ir, _rewrite_rule

# Says of a node or a value that it cannot match (False) or may (True). None stops further tests,
# where stock might raise before it came to them.
_Test = Callable[[Any], bool | None]


def _operator_of(pattern: Any) -> str | None:
    return str(pattern.op) if type(pattern.op) is _pattern_ir.StringConstantPattern else None


def first_operator(rule: Any) -> str | None:
    """The operator that a match must begin with, if the rule matches in the standard way."""
    matcher: Any = getattr(rule, "_matcher", None)
    if type(rule) is not _rewrite_rule.RewriteRule or getattr(rule, "_verbose", True):
        return None
    if type(matcher) is not _matcher.SimplePatternMatcher:
        return None
    return _operator_of(matcher.pattern.output_nodes[0])


def _constant_test(pattern: Any) -> _Test:
    def test(value: Any) -> bool | None:
        if (tensor := value.const_value) is None:
            return False
        if type(tensor) is not ir.Tensor or type(array := tensor.raw) is not np.ndarray:
            return None
        if isinstance(pattern.value, list):
            return bool(array.shape == (len(pattern.value),))
        if array.dtype.kind not in "biuf":
            return None
        return array.ndim == 0 and math.isclose(
            array.item(), pattern.value, rel_tol=pattern._rel_tol, abs_tol=pattern._abs_tol
        )

    return test


def _value_test(pattern: Any) -> _Test | None:
    if type(pattern) is _pattern_ir.Constant:
        return _constant_test(pattern)
    if type(pattern) is not _pattern_ir.NodeOutputPattern:
        return None
    test = _node_test(pattern.producer())
    return lambda value: (node := value.producer()) is not None and test(node)


def _node_test(pattern: Any) -> _Test:
    operator = _operator_of(pattern)
    most_inputs = math.inf if pattern.allow_other_inputs else len(pattern.inputs)
    tests = [(i, test) for i, each in enumerate(pattern.inputs) if (test := _value_test(each))]

    def test_node(node: Any) -> bool | None:
        inputs = node.inputs
        if (operator is not None and node.op_type != operator) or len(inputs) > most_inputs:
            return False
        for index, test in tests:
            if index >= len(inputs) or inputs[index] is None:
                return False
            if not (verdict := test(inputs[index])):
                return verdict
        return True

    return test_node


def _shared_inputs(pattern: Any) -> list[int] | None:
    """For each further output node, an input of the first one that it must have too."""

    def variables(node: Any) -> dict[str, int]:
        named = [(each, i) for i, each in enumerate(node.inputs) if type(each) is _pattern_ir.Var]
        return {each.name: i for each, i in named if each.name and not each.can_match_none}

    first, *others = map(variables, pattern.output_nodes)
    shared = [next((first[name] for name in other if name in first), -1) for other in others]
    has_operators = all(node.op_identifier() for node in pattern.output_nodes[1:])
    return shared if shared and has_operators and -1 not in shared else None


class _Candidates:
    """What the matcher takes for a function with only these nodes."""

    def __init__(self, graph: Any, nodes: list[Any]) -> None:
        self.graph, self._nodes = graph, nodes

    def __iter__(self) -> Iterator[Any]:
        return iter(self._nodes)


class _NearbyMatcher:
    """Looks for a pattern's further outputs only among the users of the first one's inputs."""

    def __init__(self, matcher: Any, shared: list[int]) -> None:
        self._matcher, self._shared = matcher, shared
        self._operators = {node.op_identifier() for node in matcher.pattern.output_nodes[1:]}
        self._places: dict[Any, dict[Any, int]] = {}  # a rewrite keeps the other nodes in order

    def match(self, model: Any, _: Any, node: Any, **options: Any) -> Any:
        graph, inputs = node.graph, node.inputs
        if graph is None:
            return self._matcher.match(model, _, node, **options)
        values = [inputs[i] for i in self._shared if i < len(inputs) and inputs[i] is not None]
        users = {user for value in values for user in value.consumers() if user.graph is graph}
        nodes = [user for user in users if user.op_identifier() in self._operators]
        if len(nodes) > 1:
            if not self._places.get(graph, {}).keys() >= set(nodes):
                self._places[graph] = {each: place for place, each in enumerate(graph)}
            nodes.sort(key=self._places[graph].__getitem__)
        return self._matcher.match(model, _Candidates(graph, nodes), node, **options)


def _prepared(rule: Any) -> tuple[str | None, _Test | None, Any]:
    if (operator := first_operator(rule)) is None:
        return None, None, rule
    pattern = rule._matcher.pattern
    if shared := _shared_inputs(pattern):
        rule = copy.copy(rule)
        rule._matcher = _NearbyMatcher(rule._matcher, shared)
    return operator, _node_test(pattern.output_nodes[0]), rule


class IndexedRules:
    """Stands for a rule set that has one rule, and for that rule too, in one walk over a graph.

    It tries the real rules in their order, and then has the attributes of the one that matched.
    """

    def __init__(self, rule_set: Any, walk: Callable[..., int]) -> None:
        self._all, self._walk = list(rule_set.rules), walk
        self._prepared = [_prepared(rule) for rule in self._all]
        self._by_operator: dict[str, list[tuple[_Test | None, Any]]] = {}
        self._matched: Any = None
        self.rules = (self,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._matched, name)

    def _apply_to_graph_or_function(self, *args: Any, **options: Any) -> int:
        return self._walk(self, *args, **options)

    def graph_pre_visitor(self) -> None:
        for rule in self._all:
            if rule.graph_pre_visitor:
                rule.graph_pre_visitor()

    def graph_post_visitor(self) -> None:
        for rule in self._all:
            if rule.graph_post_visitor:
                rule.graph_post_visitor()

    def try_rewrite(self, model: Any, graph: Any, node: Any, verbose: Any, tracer: Any) -> Any:
        rules = self._by_operator.get(operator := node.op_type)
        if rules is None:
            rules = [(test, rule) for op, test, rule in self._prepared if op in (None, operator)]
            self._by_operator[operator] = rules
        for test, rule in rules:
            if test is None or test(node) is not False:
                delta = rule.try_rewrite(model, graph, node, verbose=verbose, tracer=tracer)
                # A function has no initializers, so stock goes on to the next rule.
                if delta and not (delta.new_initializers and isinstance(graph, ir.Function)):
                    self._matched = rule
                    return delta
        return None
