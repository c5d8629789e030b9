"""Gives each step its type, and puts one cast wherever a reader needs another type."""

import collections
from typing import Any

from onnx import AttributeProto, NodeProto, helper

from lowerkit.onnx._editor.edits.scopes import Namespace, Scope, rename_in_annotations
from lowerkit.onnx._editor.precision import operators, types
from lowerkit.onnx._editor.precision.steps import Flow, Mode, Step, Use, Value
from lowerkit.onnx._editor.storage import weights
from lowerkit.onnx._editor.storage.casts import Cast
from lowerkit.onnx._file import protos

# The operators with an attribute for the type of their inner arithmetic.
_INNER_TYPES = dict.fromkeys(
    ("GroupNormalization", "LayerNormalization", "RMSNormalization", "Range"), "stash_type"
) | {"Attention": "softmax_precision", "QuantizeLinear": "precision"}


def _set_integer(node: NodeProto, name: str, number: int) -> None:
    found = protos.attribute_of(node, name)
    (found or node.attribute.add(name=name, type=AttributeProto.INT)).i = number


def _casts_another_kind(step: Step) -> bool:
    """Whether it makes a float of an integer, say. Then no cast of its result is needed."""
    return step.op in operators.CASTS and step.mode is not Mode.AS_IT_IS


def _own_type(value: Value, target: int) -> int:
    own = value.new_type(target)
    if not _casts_another_kind(value.step):
        return own
    wanted = {use.new_type(target) for use in value.uses}
    return own if own in wanted else min(wanted, default=own)


def _retype_step(step: Step, own_types: dict[Value, int]) -> None:
    node, result = step.node, step.results[0] if step.results else None
    for attribute in node.attribute if node and step.op in _INNER_TYPES else ():
        if attribute.name == _INNER_TYPES[step.op] and attribute.i in types.NAMES:
            attribute.i = types.FLOAT32
    if result is None:
        return
    new = own_types[result]
    if node and step.op == "CastLike":
        node.op_type = "Cast"
        del node.input[1:]
        _set_integer(node, "to", new)
    elif new == types.element(result.type):
        return
    elif step.tensor is not None:
        weights.cast_tensor(step.tensor, Cast(new, step.saturates and new != types.FLOAT32))
        if node and not any(each.name.endswith("value") for each in node.attribute):
            node.ClearField("attribute")
            node.attribute.append(helper.make_attribute("value", step.tensor))
    elif node and step.type_attribute:
        _set_integer(node, step.type_attribute, new)
    elif node and step.op == "Optional":
        for attribute in node.attribute:
            types.set_element(attribute.tp, new)


class Rewriter:
    """A Cast or Identity that is still needed keeps its name, so a second run changes nothing."""

    def __init__(self, space: Namespace, flow: Flow, target: int) -> None:
        self._space, self._flow, self._target = space, flow, target
        self._own_types = {value: _own_type(value, target) for value in flow.values}
        # The name of each value in each type that is read, once it is decided.
        self._names: dict[Value, dict[int, str]] = collections.defaultdict(dict)
        # Outputs that need a node of their own, at the end of their scope.
        self._copies: dict[Scope, list[tuple[Value, int, str]]] = collections.defaultdict(list)
        self._old_casts = {
            (alias.value, types.element(alias.type)): name
            for scope, aliases in flow.aliases.items()
            for name, alias in reversed(aliases.items())
            if alias.value.scope is scope and name not in scope.outputs
        }

    def _name(self, value: Value, data_type: int) -> str:
        names = self._names[value]
        if data_type not in names:
            is_free = value.name not in value.scope.outputs or value.name in value.scope.inputs
            if data_type == self._own_types[value] and is_free:
                names[data_type] = value.name
            elif data_type != self._own_types[value] and (value, data_type) in self._old_casts:
                names[data_type] = self._old_casts[value, data_type]
            else:
                wish = f"{value.name}_{types.NAMES[data_type]}"
                names[data_type] = self._space.names.fresh(wish)
        return names[data_type]

    def _stays(self, output: Use) -> bool:
        """Whether an output has its value's own name and type."""
        name = output.scope.body.output[output.position].name
        own = output.value.name, self._own_types[output.value]
        return (name, output.new_type(self._target)) == own

    def _name_output(self, use: Use, named: dict[tuple[Scope, str], int]) -> None:
        """Gives the output's name to the value or to its cast, or else to a node of its own."""
        value, scope, wanted = use.value, use.scope, use.new_type(self._target)
        info = scope.body.output[use.position]
        if use.type is not None:
            types.set_element(info.type, wanted)
        is_own_type = wanted == self._own_types[value]
        if named.get((scope, info.name)) == wanted:
            return
        if self._stays(use):
            self._names[value][wanted] = value.name
        else:
            # This happens only in a subgraph, whose outputs go by position.
            is_taken = (scope, info.name) in named or info.name in scope.inputs
            if is_taken or info.name not in scope.definitions:
                info.name = self._space.names.fresh(info.name)
            can_have_name = value.scope is scope and (value.node is not None or not is_own_type)
            if can_have_name and wanted not in self._names[value]:
                self._names[value][wanted] = info.name
            else:
                self._copies[scope].append((value, wanted, info.name))
        named[scope, info.name] = wanted

    def _rename(self, values: list[Value]) -> None:
        """Visits each node once, since a Split may have thousands of results."""
        new = {(v.scope, v.name): self._name(v, self._own_types[v]) for v in values}
        for value in {id(value.node or value): value for value in values}.values():
            scope, node = value.scope, value.node
            if node is not None:
                node.output[:] = [new.get((scope, name), name) for name in node.output[:]]
            elif value.step.tensor is not None:
                value.step.tensor.name = new[scope, value.name]

    def _copy_node(self, scope: Scope, value: Value, data_type: int, name: str) -> NodeProto:
        """The Cast or Identity that gives the value this type and name."""
        alias, own = self._flow.aliases[scope].get(name), self._own_types[value]
        node: Any = alias.node if alias else scope.body.node.add(output=[name])
        source, step = self._name(value, own), value.step
        if _casts_another_kind(step) and step.node and data_type != own:
            source = step.node.input[0]
        node.op_type = "Identity" if data_type == own else "Cast"
        node.input[:] = [source]
        node.ClearField("attribute")
        if data_type != own:
            _set_integer(node, "to", data_type)
        self._space.import_standard_operators()
        return node

    def _redeclare(self, final: dict[tuple[Scope, str], int], described: list[Value]) -> None:
        """`final` has the element type of each float that had or has a name; 0 if it is gone."""
        for scope in self._space.scopes:
            stale = []
            for info in (*scope.body.input, *scope.body.value_info):
                if (new := final.get((scope.home_of(info.name), info.name))) == 0:
                    stale.append(info)
                elif new:
                    types.set_element(info.type, new)
            protos.remove_all(scope.body.value_info, stale)
            self._move_annotations(scope, final)
        outputs = {(s, info.name): info for s in self._space.scopes for info in s.body.output}
        for value in described:
            if (info := outputs.get((value.scope, value.name))) is not None:
                copy = protos.append_copy(value.scope.body.value_info, info)
                copy.name = self._name(value, self._own_types[value])
                types.set_element(copy.type, self._own_types[value])

    def _move_annotations(self, scope: Scope, final: dict[tuple[Scope, str], int]) -> None:
        """From each Cast or Identity that is gone, to the value that it read."""

        def lasting(name: str) -> str:
            home = scope.home_of(name)
            alias = self._flow.aliases[home].get(name)
            if alias is None or final[home, name]:
                return name
            return self._name(alias.value, self._own_types[alias.value])

        rename_in_annotations(scope.body, lasting)

    def _connect_readers(self) -> None:
        uses = [use for step in self._flow.steps for use in step.uses]
        outputs = [use for use in uses if use.node is None]
        named: dict[tuple[Scope, str], int] = {}
        outputs.sort(key=self._stays, reverse=True)
        for use in outputs:
            self._name_output(use, named)
        for use in uses:
            if use.node is not None:
                name = self._name(use.value, use.new_type(self._target))
                if use.node.input[use.position] != name:
                    use.node.input[use.position] = name

    def _put_in_order(self, scope: Scope, casts: dict[int, list[NodeProto]]) -> None:
        """`casts` has those that follow each node, or that begin each scope, by its `id`."""
        copies = {id(alias.node) for alias in self._flow.aliases[scope].values()}
        order = list(casts.get(id(scope), ()))
        for node in scope.nodes:
            if id(node) not in copies:
                order += node, *casts.get(id(node), ())
        order += (self._copy_node(scope, *output) for output in self._copies[scope])
        protos.keep_only(scope.body.node, order)

    def run(self) -> None:
        flow = self._flow
        self._connect_readers()
        for step in flow.steps:
            if step.mode is not Mode.AS_IT_IS:
                _retype_step(step, self._own_types)
        final = {(scope, name): 0 for scope, names in flow.aliases.items() for name in names}
        casts: dict[int, list[NodeProto]] = collections.defaultdict(list)
        renamed = []
        for value in flow.values:
            scope, own = value.scope, self._own_types[value]
            if own not in types.NAMES:
                continue
            if self._name(value, own) != value.name:
                final[scope, value.name] = 0
                renamed.append(value)
            for data_type, name in sorted(self._names[value].items()):
                final[scope, name] = data_type
                if data_type != own:
                    after = id(scope if value.node is None else value.node)
                    casts[after].append(self._copy_node(scope, value, data_type, name))
        self._rename(renamed)
        for scope in self._space.scopes:
            self._put_in_order(scope, casts)
            final |= {(scope, name): data_type for _, data_type, name in self._copies[scope]}
        self._redeclare(final, renamed)
