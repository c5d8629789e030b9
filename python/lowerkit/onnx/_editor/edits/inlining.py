"""Replaces each call of a function with the function's body."""

import itertools
from collections.abc import Collection, Sequence

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TensorProto

from lowerkit.onnx._editor.edits import calls, inlining_plan, renaming, scopes
from lowerkit.onnx._editor.edits.scopes import Names, Namespace, Scope
from lowerkit.onnx._file import protos
from lowerkit.onnx._file.protos import Key


class _Template:
    """A function in which no name hides another, so that one table can rename a copy of it."""

    def __init__(self, model: ModelProto, function: FunctionProto) -> None:
        space = Namespace(model, function).without_reused_names()
        self.function = function
        self.nodes = space.root.nodes
        self.names = list({name: None for scope in space.scopes for name in scope.definitions})
        self.defaults = {attribute.name: attribute for attribute in function.attribute_proto}


class _Caller:
    """The main graph or function into which calls are being inlined."""

    def __init__(self, space: Namespace, has_many_calls: bool) -> None:
        self.space = space
        self.has_many_calls = has_many_calls
        self.value_names = space.names
        # onnxruntime refuses a graph in which two nodes have one name.
        self.node_names = Names(node.name for scope in space.scopes for node in scope.nodes)
        # (new, old): attributes that this function has gained, and that its callers must set.
        self.twins: list[tuple[str, str]] = []
        self._twin_names: dict[tuple[str, bytes], str] = {}
        self._optional = set(space.function.attribute if space.function else ())
        defaults = space.function.attribute_proto if space.function else ()
        self._attribute_names = Names([*self._optional, *(entry.name for entry in defaults)])

    def reference_with_default(self, name: str, default: AttributeProto) -> str:
        """An attribute of this function that is `name` where that is set, and else the default."""
        if name not in self._optional:
            return name
        wish = name, default.SerializeToString()
        if wish not in self._twin_names:
            self._twin_names[wish] = twin = self._attribute_names.fresh(name)
            protos.append_copy(self.space.owner.attribute_proto, default).name = twin
            self.twins.append((twin, name))
        return self._twin_names[wish]


class _Expansion:
    """The inlining of one call: a copy of the function's nodes, under the caller's names."""

    def __init__(self, caller: _Caller, call: NodeProto, template: _Template) -> None:
        self._caller = caller
        self._template = template
        self._given = {attribute.name: attribute for attribute in call.attribute[:]}
        function = template.function
        arguments = itertools.chain(call.input[:], itertools.repeat(""))
        self._names: dict[str, str] = dict(zip(function.input[:], arguments, strict=False))
        # Results that are an argument, or the same value as another result.
        self._copies: list[tuple[str, str]] = []
        for formal, actual in zip(function.output[:], call.output[:], strict=False):
            if actual and self._names.setdefault(formal, actual) != actual:
                self._copies.append((self._names[formal], actual))
        fresh = caller.value_names.fresh
        self._locals = {name: fresh(name) for name in template.names if name not in self._names}
        self._names |= self._locals

    def _rename(self, name: str) -> str:
        return self._names.get(name, name)

    def _adapt_graphs(self, attribute: AttributeProto) -> None:
        for graph in protos.graphs_in([attribute]):
            scopes.rename_declarations(graph, self._rename)
            for node in graph.node:
                self._adapt(node)

    def _bind(self, attribute: AttributeProto) -> bool:
        """Gives a reference to an attribute the call's value or the default. False if neither."""
        name, reference = attribute.name, attribute.ref_attr_name
        given, default = self._given.get(reference), self._template.defaults.get(reference)
        if given is None and default is None:
            return False
        attribute.CopyFrom(default if given is None else given)
        attribute.name = name
        if given is None:
            self._adapt_graphs(attribute)
        elif given.ref_attr_name and default is not None:
            attribute.ref_attr_name = self._caller.reference_with_default(
                given.ref_attr_name, default
            )
        return True

    def _adapt(self, node: NodeProto) -> None:
        scopes.rename_in_node(node, self._rename)
        if node.name:
            node.name = self._caller.node_names.fresh(node.name)
        unset = []
        for attribute in node.attribute[:]:
            if not attribute.ref_attr_name:
                self._adapt_graphs(attribute)
            elif not self._bind(attribute):
                unset.append(attribute)
        if unset:
            protos.remove_all(node.attribute, unset)

    def _describe_locals(self, body: protos.Body) -> None:
        for info in self._template.function.value_info[:]:
            if info.name in self._locals:
                copy = protos.append_copy(body.value_info, info)
                copy.name = self._locals[info.name]
                # A symbol would claim that every call has the same size.
                if self._caller.has_many_calls:
                    for dim in copy.type.tensor_type.shape.dim:
                        dim.ClearField("dim_param")

    def append_to(self, scope: Scope) -> list[NodeProto]:
        entries = scope.body.node
        nodes = [protos.append_copy(entries, node) for node in self._template.nodes]
        for node in nodes:
            self._adapt(node)
        for source, result in self._copies:
            nodes.append(entries.add())
            scope.make_identity(nodes[-1], source, result)
        self._describe_locals(scope.body)
        return nodes


def _parameter_names(root: Scope, call: NodeProto, function: FunctionProto) -> dict[str, str]:
    """Maps a call's arguments and results to the names of the function's parameters.

    onnxruntime's helper renames them in this way, and its subclasses rely on it.
    """
    pairs = [
        *zip(call.input, function.input, strict=False),
        *zip(call.output, function.output, strict=False),
    ]
    mapping: dict[str, str] = {}
    wanted_by: dict[str, str] = {}
    for actual, formal in pairs:
        is_weight = isinstance(root.definitions.get(actual), TensorProto)
        is_first = actual not in mapping and formal not in wanted_by
        if actual in root.definitions and formal and is_first and not is_weight:
            mapping[actual], wanted_by[formal] = formal, actual
    # Drop each renaming that would take the name of an input, output or weight that is not renamed.
    weights = [tensor.name for tensor in root.body.initializer]
    staying = [name for name in (*root.inputs, *root.outputs, *weights) if name not in mapping]
    while staying:
        if (loser := wanted_by.pop(staying.pop(), None)) is not None:
            del mapping[loser]
            staying.append(loser)
    return {actual: formal for actual, formal in mapping.items() if actual != formal}


class _Inliner:
    def __init__(
        self, targets: dict[Key, Namespace], spaces: Sequence[Namespace], takes_names: bool
    ) -> None:
        self._op_types = {name for _, name, _ in targets}
        self._takes_names = takes_names
        self._targets = targets
        self._has_many_calls = sum(len(calls.calls_in(space, targets)) for space in spaces) > 1
        self._templates: dict[Key, _Template] = {}
        self._twins: dict[Key, list[tuple[str, str]]] = {}

    def _sites(self, nodes: Sequence[NodeProto]) -> dict[int, Key]:
        named = ((n, protos.called_by(n)) for n in nodes if n.op_type in self._op_types)
        return {id(node): key for node, key in named if key in self._targets}

    def _set_twins(self, space: Namespace) -> None:
        for scope in space.scopes if self._twins else ():
            for node in scope.nodes:
                if twins := self._twins.get(protos.called_by(node)):
                    given = {attribute.name: attribute for attribute in node.attribute}
                    for twin, name in twins:
                        if name in given:
                            protos.append_copy(node.attribute, given[name]).name = twin

    def _prepare_names(self, space: Namespace, sites: dict[int, Key]) -> Namespace:
        direct = [node for node in space.root.nodes if id(node) in sites]
        if self._takes_names and space.function is None and len(direct) == 1:
            callee = self._targets[sites[id(direct[0])]].owner
            if mapping := _parameter_names(space.root, direct[0], callee):
                renaming.rename_in(space, mapping)
                space = Namespace(space.model)
        # Inlining changes the order in which values are defined, and so which names may be reused.
        return space.without_reused_names()

    def inline_into(self, space: Namespace) -> int:
        nodes = [node for scope in space.scopes for node in scope.nodes]
        if not (sites := self._sites(nodes)):
            self._set_twins(space)
            return 0
        space = self._prepare_names(space, sites)
        caller = _Caller(space, self._has_many_calls)
        self._set_twins(space)
        for scope in reversed(space.scopes):
            if any(id(node) in sites for node in scope.nodes):
                order = []
                for node in scope.nodes:
                    if (key := sites.get(id(node))) is None:
                        order.append(node)
                        continue
                    if key not in self._templates:
                        self._templates[key] = _Template(space.model, self._targets[key].owner)
                    order += _Expansion(caller, node, self._templates[key]).append_to(scope)
                protos.keep_only(scope.body.node, order)
        if caller.twins:
            self._twins[protos.key_of(space.owner)] = caller.twins
        return len(sites)


def inline(
    spaces: Sequence[Namespace], keys: Collection[Key], label: str, takes_names: bool = False
) -> int:
    """Inlines and removes these functions, and returns the number of calls.

    With `takes_names`, the values of a single call in the main graph get the parameters' names.
    """
    model, functions = spaces[0].model, calls.by_key(spaces)
    targets = {key: space for key, space in functions.items() if key in keys}
    ordered = [*(functions[key] for key in calls.callees_first(functions)), spaces[0]]
    imports = inlining_plan.plan(label, ordered, targets)
    inliner, count = _Inliner(targets, spaces, takes_names), 0
    for space in ordered:
        for domain, version in imports[space].items():
            space.owner.opset_import.add(domain=domain, version=version)
        count += inliner.inline_into(space)
    protos.remove_all(model.functions, [f for f in model.functions if protos.key_of(f) in keys])
    return count


def unroll(model: ModelProto, name: str) -> int:
    """Inlines and removes the functions of this name. Returns the number of calls."""
    keys = {protos.key_of(function) for function in model.functions if function.name == name}
    if not keys:
        raise calls.NoMatchError("function named", name, (f.name for f in model.functions))
    return inline(scopes.namespaces(model), keys, repr(name), takes_names=True)
