"""Reads a graph into steps, and works out the type of each value on the way.

onnx's own inference gives up after an unknown operator, and is quadratic in subgraphs.
"""

from collections.abc import Collection, Sequence
from typing import Any

from onnx import NodeProto, TensorProto

from lowerkit.onnx._editor.edits import constants
from lowerkit.onnx._editor.edits.scopes import Namespace, Scope
from lowerkit.onnx._editor.precision import signatures, steps, types
from lowerkit.onnx._editor.precision.signatures import Schema
from lowerkit.onnx._editor.precision.steps import Alias, Flow, Mode, Reason, Step, Use, Value
from lowerkit.onnx._file import protos

_COPIES = ("Cast", "CastLike", "Identity")
_TAKE_ANY_TYPE = ("Cast", "CastLike", "Shape", "Size")


def _stated_type(node: NodeProto, schema: Schema) -> str | None:
    if schema.name == "Optional":
        return next((types.spell(each.tp) for each in node.attribute), None)
    if schema.name == "LayerNormalization":
        return types.tensor_of(protos.integer_of(node, "stash_type") or types.FLOAT32)
    return schema.type_attribute and types.tensor_of(protos.integer_of(node, schema.type_attribute))


def _tensor_in(node: NodeProto) -> TensorProto | None:
    """The value of a Constant or a ConstantOfShape."""
    attributes = node.attribute[:]
    if not attributes and node.op_type == "ConstantOfShape":
        return TensorProto(data_type=types.FLOAT32, dims=[1], float_data=[0])
    if len(attributes) != 1:
        return None
    if attributes[0].name == "sparse_value":
        return attributes[0].sparse_tensor.values
    return constants.dense_value(attributes[0].name, attributes[0])


def _initializers(scope: Scope) -> list[TensorProto]:
    return [*scope.body.initializer, *(each.values for each in scope.body.sparse_initializer)]


def _layout(node: NodeProto, body: Scope, version: int) -> tuple[int, int, int] | None:
    """How a node's values meet those of its body.

    That is: the node's inputs that the body does not get, the inputs and then the outputs of the
    body that are controls, and after those, the values that are carried from round to round.
    """
    if node.op_type == "Loop":
        return 0, 2, len(node.input) - 2
    if node.op_type == "Scan":
        return int(version < 9), 0, len(body.inputs) - protos.integer_of(node, "num_scan_inputs")
    return {"If": (1, 0, 0), "SequenceMap": (0, 0, 0)}.get(node.op_type)


class _Reader:
    def __init__(self, space: Namespace, target: int, keep: Collection[str]) -> None:
        self._target, self._keep = target, keep
        self._opsets = protos.opsets_of(space.model)
        self._names: dict[Scope, dict[str, Alias]] = {scope: {} for scope in space.scopes}
        self._declared = {
            scope: {i.name: i.type for i in (*scope.body.value_info, *scope.body.output)}
            for scope in space.scopes
        }
        self.flow = Flow([], [], {scope: {} for scope in space.scopes})

    def _step(
        self, op: str, node: Any = None, mode: Mode = Mode.TARGET, reason: Reason | None = None
    ) -> Step:
        self.flow.steps.append(step := Step(op, node, mode, reason))
        return step

    def _look_up(self, scope: Scope, name: str) -> tuple[Value, str | None]:
        while name not in self._names[scope] and scope.parent:
            scope = scope.parent
        value, spelled, _ = self._names[scope][name]
        return value, spelled or value.type

    def _define(
        self, scope: Scope, name: str, spelled: str | None, step: Step, node: Any = None
    ) -> Value:
        if spelled is None and name in self._declared[scope]:
            spelled = types.spell(self._declared[scope][name])
        value = Value(scope, name, spelled, step, node)
        self._names[scope][name] = Alias(value, spelled, None)
        if spelled is None or types.is_float(spelled):
            step.results.append(value)
            self.flow.values.append(value)
        return value

    def _use(
        self, scope: Scope, name: str, step: Step, node: Any, position: int, any_type: bool = False
    ) -> str | None:
        value, spelled = self._look_up(scope, name)
        if spelled is None or types.is_float(spelled):
            use = Use(value, spelled, step, scope, node, position, any_type)
            step.uses.append(use)
            value.uses.append(use)
        return spelled

    def _constant(self, scope: Scope, name: str, tensor: TensorProto, node: Any = None) -> Step:
        step = self._step(steps.CONSTANT, node)
        step.tensor = tensor
        self._define(scope, name, types.tensor_of(tensor.data_type) or types.OTHER, step, node)
        return step

    def read_nodes(self, scope: Scope) -> None:
        for tensor in _initializers(scope):
            if scope.parent and tensor.name in scope.inputs:
                self._look_up(scope, tensor.name)[0].step.mode = Mode.AS_IT_IS
            else:
                self._constant(scope, tensor.name, tensor)
        for entry in zip(scope.nodes, scope.callees, scope.reads, scope.writes, strict=True):
            self._read_node(scope, *entry)

    def _leave_alone(self, scope: Scope, node: NodeProto, reason: Reason) -> None:
        """Makes a step of a node whose values keep their types, also those of its subgraphs."""
        for body in scope.bodies.get(id(node), ()):
            edge = self._step(steps.LINK, None, Mode.AS_IT_IS)
            for info in body.body.input:
                self._define(body, info.name, types.spell(info.type), edge)
            self.read_nodes(body)
            for position, info in enumerate(body.body.output):
                self._use(body, info.name, edge, None, position)
        step = self._step("", node, Mode.AS_IT_IS, reason)
        for position, name in enumerate(node.input[:]):
            if name:
                self._use(scope, name, step, node, position)
        for name in filter(None, node.output[:]):
            self._define(scope, name, None, step, node)

    def _read_node(
        self, scope: Scope, node: NodeProto, key: protos.Key, reads: list[str], writes: list[str]
    ) -> None:
        domain, op_type, _ = key
        op = "" if domain else op_type
        is_kept = bool(self._keep) and (op_type in self._keep or node.name in self._keep)
        schema = signatures.schema_of(domain, op_type, self._opsets.get(domain, 0))
        if schema is None:
            is_read = False
        elif bodies := scope.bodies.get(id(node)):
            is_read = not domain and self._read_control_flow(scope, node, bodies, schema, is_kept)
        elif op in ("Constant", "ConstantOfShape"):
            is_read = self._read_constant(scope, node, schema, is_kept)
        else:
            is_read = self._read_operator(scope, node, op, schema, reads, writes, is_kept)
        if not is_read:
            self._leave_alone(scope, node, Reason.ASKED if is_kept else Reason.UNKNOWN)

    def _restrict(self, step: Step, is_kept: bool, is_typed: bool, has_target: bool) -> None:
        if is_kept or not is_typed:
            step.mode, step.reason = Mode.AS_IT_IS, Reason.ASKED if is_kept else Reason.UNTYPED
        elif not has_target and step.mode is Mode.TARGET:
            step.mode, step.reason = Mode.FLOAT32, Reason.LACKING

    def _read_constant(self, scope: Scope, node: NodeProto, schema: Schema, is_kept: bool) -> bool:
        if (tensor := _tensor_in(node)) is None or len(node.output) != 1:
            return False
        step = self._constant(scope, node.output[0], tensor, node)
        has_target = types.tensor_of(self._target) in schema.allowed[schema.outputs[0]]
        self._restrict(step, is_kept, True, has_target)
        return True

    def _read_operator(
        self,
        scope: Scope,
        node: NodeProto,
        op: str,
        schema: Schema,
        reads: list[str],
        writes: list[str],
        is_kept: bool,
    ) -> bool:
        found = [self._look_up(scope, name) if name else (None, "") for name in reads]
        given, stated = tuple(spelled for _, spelled in found), _stated_type(node, schema)
        signature = signatures.signature(schema, given, len(writes), stated, self._target)
        if signature is None or (op in _COPIES and not (reads and all(reads) and writes)):
            return False
        # A reader can show the type of an unknown operator's result.
        for (value, old), spelled in zip(found, signature.inputs, strict=True):
            if value and old is None and types.is_tensor(spelled):
                value.type = spelled
        source, first = found[0] if found else (None, None)
        result = signature.outputs[0] if writes else None
        is_copy = op in _COPIES and types.is_float(first) and types.is_float(result)
        if source and is_copy and types.is_tensor(first) and not is_kept:
            alias = Alias(source, result, node)
            self._names[scope][writes[0]] = self.flow.aliases[scope][writes[0]] = alias
            return True
        step = self._step(op, node)
        step.source, step.type_attribute = source, schema.type_attribute
        is_typed = None not in signature.outputs and (
            op in _TAKE_ANY_TYPE or None not in signature.inputs
        )
        self._restrict(step, is_kept, is_typed, signature.has_target)
        if schema.is_tied:
            step.mode, step.reason = Mode.AS_IT_IS, Reason.TIED
        is_fixed = step.mode is Mode.AS_IT_IS
        wide = step
        if (signature.wide_inputs or signature.wide_outputs) and not is_fixed:
            wide = self._step("", None, Mode.FLOAT32)
        any_type = op in _TAKE_ANY_TYPE and not is_fixed
        # A CastLike to a float will become a Cast.
        is_cast = op == "CastLike" and types.is_float(result) and not is_fixed
        for position, name in enumerate(reads[:1] if is_cast else reads):
            if name:
                reader = wide if position in signature.wide_inputs else step
                self._use(scope, name, reader, node, position, any_type)
        for position, (name, spelled) in enumerate(zip(writes, signature.outputs, strict=True)):
            if name:
                writer = wide if position in signature.wide_outputs else step
                self._define(scope, name, spelled, writer, node)
        return True

    def _read_control_flow(
        self, scope: Scope, node: NodeProto, bodies: Sequence[Scope], schema: Schema, is_kept: bool
    ) -> bool:
        """Makes one link of all the values that must have one type, inside and outside."""
        if (layout := _layout(node, bodies[0], self._opsets[""])) is None:
            return False
        skipped, controls, carried = layout
        given, results, leading = node.input[skipped:], node.output[:], controls // 2
        sizes = {(len(body.body.input), len(body.body.output) - leading) for body in bodies}
        if sizes != {(len(given), len(results))} or not all(given[controls:]):
            return False
        entering = [Step(steps.LINK, node) for _ in given]
        leaving = entering[controls:][: min(max(carried, 0), len(results))]
        fresh = [Step(steps.LINK, node) for _ in results[len(leaving) :]]
        self.flow.steps += entering
        is_map = node.op_type == "SequenceMap"
        for position, (name, link) in enumerate(zip(given, entering, strict=True)):
            info, spelled = bodies[0].body.input[position], types.OTHER
            if position >= controls:
                outer = self._use(scope, name, link, node, skipped + position)
                inner = types.tensor_of(types.element(outer)) if is_map else outer
                spelled = types.spell(info.type) or inner  # type: ignore[assignment]
            self._define(bodies[0], info.name, spelled, link)
        for body in bodies:
            self.read_nodes(body)
        self.flow.steps += fresh
        for position, (name, link) in enumerate(
            zip(results, leaving + fresh, strict=True), leading
        ):
            inside = [
                self._use(body, body.body.output[position].name, link, None, position)
                for body in bodies
            ]
            made = next(filter(None, inside), None)
            if name:
                self._define(scope, name, made and f"seq({made})" if is_map else made, link, node)
        allowed = schema.allowed[schema.outputs[0]] | schema.allowed[schema.inputs[-1]]
        for link in (*entering, *fresh):
            ports = [each.type for each in link.ports]
            changed = {types.with_element(each, self._target) for each in ports if each}
            self._restrict(link, is_kept, None not in ports, changed <= allowed)
        return True

    def read_main_graph(self, scope: Scope, converts_io: bool) -> None:
        mode = Mode.TARGET if converts_io else Mode.AS_IT_IS
        weights = {tensor.name for tensor in _initializers(scope)}
        for info in scope.body.input:
            if info.name not in weights:
                spelled = types.spell(info.type)
                step = self._step(steps.INPUT, None, mode if spelled else Mode.AS_IT_IS)
                self._define(scope, info.name, spelled, step)
        self.read_nodes(scope)
        if not converts_io and not scope.space.lists_initializers:
            for name in weights.intersection(scope.inputs):
                step = self._look_up(scope, name)[0].step
                step.mode, step.reason = Mode.AS_IT_IS, Reason.DEFAULT
        for position, info in enumerate(scope.body.output):
            is_typed = self._look_up(scope, info.name)[1] is not None
            step = self._step(steps.OUTPUT, None, mode if is_typed else Mode.AS_IT_IS)
            # An input that is also an output has one name, and so one type.
            is_input = info.name in scope.inputs and converts_io
            self._use(scope, info.name, step, None, position, is_input)


def read(space: Namespace, target: int, converts_io: bool, keep: Collection[str]) -> Flow:
    """The graph must be sorted, and no subgraph may reuse a name from outside."""
    reader = _Reader(space, target, keep)
    reader.read_main_graph(space.root, converts_io)
    return reader.flow
