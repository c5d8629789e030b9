"""ONNX's scoping rules, which every edit goes through.

A subgraph reads the names of the graphs around it. Its inputs and initializers may hide them, and
its nodes may reuse a name that a sibling has, or that an outer graph defines only later. A function
sees nothing but its inputs. So an edit never assigns a name itself: it notes in a Scope what is to
happen to a value, and `Namespace.commit` rewrites every mention and moves inner names aside.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from lowerkit.onnx._file import protos

Value: TypeAlias = tuple["Scope", str]
Renamer: TypeAlias = Callable[[str], str]

# From this version on an initializer need not be an input, and one that is can be overridden.
FREE_INITIALIZERS = 4
_HAS_SHARDING = "device_configurations" in NodeProto.DESCRIPTOR.fields_by_name


class Cut(NamedTuple):
    """A node that is to go, and the input that is to stand for one of its outputs."""

    scope: "Scope"
    node: NodeProto
    source: str
    result: str


class Names:
    """Hands out names that nothing has yet."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)
        self._suffixes: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self.taken:
            self._suffixes[wish] = suffix = self._suffixes.get(wish, 0) + 1
            name = f"{wish}_{suffix}"
        self.taken.add(name)
        return name


def _rename_list(names: Any, renamer: Renamer) -> None:
    for index, name in enumerate(names[:]):
        if name and (new := renamer(name)) != name:
            names[index] = new


def _rename_field(messages: Iterable[Any], field: str, renamer: Renamer) -> None:
    for message in messages:
        if (name := getattr(message, field)) and (new := renamer(name)) != name:
            setattr(message, field, new)


def rename_in_node(node: NodeProto, renamer: Renamer) -> None:
    """Renames the values that a node reads and writes, but none in its subgraphs."""
    _rename_list(node.input, renamer)
    _rename_list(node.output, renamer)
    if _HAS_SHARDING and (configurations := node.device_configurations):
        for configuration in configurations:
            _rename_field(configuration.sharding_spec, "tensor_name", renamer)


def rename_in_annotations(graph: GraphProto, renamer: Renamer) -> None:
    for note in graph.quantization_annotation:
        _rename_field([note], "tensor_name", renamer)
        _rename_field(note.quant_parameter_tensor_names, "value", renamer)


def rename_declarations(body: protos.Body, renamer: Renamer) -> None:
    """Renames a body's inputs, outputs, initializers and annotations, but not its nodes."""
    _rename_field(body.value_info, "name", renamer)
    if isinstance(body, FunctionProto):
        _rename_list(body.input, renamer)
        _rename_list(body.output, renamer)
        return
    sparse = [tensor.values for tensor in body.sparse_initializer]
    _rename_field([*body.input, *body.output, *body.initializer, *sparse], "name", renamer)
    rename_in_annotations(body, renamer)


class Scope:
    """One graph or function body, as it was when the edit began, and the changes noted for it."""

    def __init__(
        self, space: "Namespace", body: protos.Body, parent: "Scope | None", holder: Any = None
    ) -> None:
        self.space = space
        self.body = body
        self.parent = parent
        self.holder: NodeProto | None = holder
        self.depth: int = parent.depth + (holder is not None) if parent else 0
        protos.check_nesting(self.depth)
        self.nodes: list[NodeProto] = body.node[:]
        self.new_names: dict[str, str] = {}
        # Values that will be defined earlier than they were, or read from further in.
        self.widened: set[str] = set()
        self.dropped: list[NodeProto] = []
        self._forwards: dict[str, Value] = {}
        self._lost: set[str] = set()
        space.scopes.append(self)
        self.children: list[Scope] = [
            Scope(space, graph, self, node)
            for node in self.nodes
            if (attributes := node.attribute)
            for graph in protos.graphs_in(attributes)
        ]

    def _names_of(self, entries: Any) -> list[str]:
        return list(entries) if isinstance(self.body, FunctionProto) else [e.name for e in entries]

    @cached_property
    def inputs(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self._names_of(self.body.input))}

    @cached_property
    def outputs(self) -> set[str]:
        """The names of the outputs. `bypass` adds each value that will stand for one."""
        return set(self._names_of(self.body.output))

    @cached_property
    def reads(self) -> list[list[str]]:
        return [node.input[:] for node in self.nodes]

    @cached_property
    def writes(self) -> list[list[str]]:
        return [node.output[:] for node in self.nodes]

    @cached_property
    def callees(self) -> list[protos.Key]:
        return list(map(protos.called_by, self.nodes))

    @cached_property
    def definitions(self) -> dict[str, Any]:
        """The node or initializer behind each name, or None for a plain input."""
        found: dict[str, Any] = dict.fromkeys(self.inputs)
        if not isinstance(self.body, FunctionProto):
            found |= {tensor.name: tensor for tensor in self.body.initializer}
            found |= {tensor.values.name: tensor for tensor in self.body.sparse_initializer}
        pairs = zip(self.nodes, self.writes, strict=True)
        found |= {name: node for node, names in pairs for name in names}
        found.pop("", None)
        return found

    @cached_property
    def uses(self) -> collections.Counter[str]:
        """How often each name is read or returned, here or further in."""
        counts = collections.Counter(itertools.chain(self.outputs, *self.reads))
        for child in self.children:
            for name in child.uses.keys() - child.definitions.keys():
                counts[name] += child.uses[name]
        del counts[""]
        return counts

    @cached_property
    def bodies(self) -> dict[int, list["Scope"]]:
        """The subgraphs of each node that has some, by the node's `id`."""
        found: dict[int, list[Scope]] = {}
        for child in self.children:
            found.setdefault(id(child.holder), []).append(child)
        return found

    def refuse_unsorted(self, *outer: set[str]) -> None:
        """Raises a ValueError unless each value is defined once, and before it is read."""
        defined = {name for name, by in self.definitions.items() if not isinstance(by, NodeProto)}
        defined.update(self.inputs, [""])

        def require(names: Iterable[str]) -> None:
            for name in names:
                if name not in defined and not any(name in each for each in outer):
                    raise ValueError(
                        f"the model is not valid: {name!r} is read before a node has computed it"
                    )

        for node, reads, writes in zip(self.nodes, self.reads, self.writes, strict=True):
            if not defined.issuperset(reads):
                require(reads)
            for body in self.bodies.get(id(node), ()):
                body.refuse_unsorted(defined, *outer)
            for name in filter(None, writes):
                if name in defined:
                    raise ValueError(f"the model is not valid: {name!r} is defined twice")
                defined.add(name)
        require(self.outputs)

    def around(self) -> Iterator["Scope"]:
        scope = self.parent
        while scope:
            yield scope
            scope = scope.parent

    def home_of(self, name: str) -> "Scope":
        """The scope that defines the name; the outermost one if none does."""
        scope = self
        while scope.parent and name not in scope.definitions:
            scope = scope.parent
        return scope

    def resolve(self, name: str) -> Value:
        """The value that a reader of this name will get, after the bypasses noted so far."""
        scope, passed = self.home_of(name), []
        while name in scope._forwards:
            passed.append((scope, name))
            scope, name = scope._forwards[name]
        for earlier, alias in passed:
            earlier._forwards[alias] = scope, name
        return scope, name

    def final_name(self, name: str) -> str:
        scope, name = self.resolve(name)
        return scope.new_names.get(name, name)

    def fixed_initializer(self, name: str) -> TensorProto | None:
        """This scope's initializer of that name, unless a caller or training can change it."""
        tensor = self.definitions.get(name)
        is_default = name in self.inputs and (self.parent or not self.space.lists_initializers)
        is_fixed = isinstance(tensor, TensorProto) and not is_default
        return tensor if is_fixed and name not in self.space.trained else None

    def move_aside(self, name: str) -> None:
        self.new_names[name] = self.space.names.fresh(name)

    def make_identity(self, node: NodeProto, source: str, result: str) -> None:
        self._lost.update(name for name in node.output[:] if name and name != result)
        for field in ("input", "output", "attribute", "domain", "overload"):
            node.ClearField(field)
        node.op_type = "Identity"
        node.input.append(source)
        node.output.append(result)
        self.space.import_standard_operators()

    def bypass(self, node: NodeProto, source: str, result: str) -> None:
        """Drop the node, and give `source` to the readers of `result`.

        As in onnxruntime's helper, the source takes the result's name if it can. Where both names
        must stay, the node becomes an Identity.
        """
        self._lost.update(name for name in node.output[:] if name and name != result)
        if not result:
            self.dropped.append(node)
            return
        home, name = self.resolve(source)
        is_computed_here = home is self and isinstance(self.definitions.get(name), NodeProto)
        can_rename = is_computed_here and name not in self.outputs
        if (home is self and name == result) or (result in self.outputs and not can_rename):
            self.make_identity(node, source, result)
            return
        if can_rename:
            self.new_names[name] = self.new_names.get(result, result)
        if result in self.outputs:
            self.outputs.add(name)
        self.new_names.pop(result, None)
        self._forwards[result] = home, name
        home.widened.add(name)
        self.dropped.append(node)

    def _drop_stale_types(self, affected: set[str]) -> None:
        """Leave no value with two entries in value_info, or with one that was not its own."""
        infos = [info for info in self.body.value_info if info.name in affected]
        described, stale = set(), []
        for info in sorted(infos, key=lambda i: i.name in self.home_of(i.name)._forwards):
            home, final = self.home_of(info.name), self.final_name(info.name)
            if (
                final in described
                or info.name not in home.definitions
                or info.name in home._lost
                or (info.name in home._forwards and final != info.name)
                or (final in home.outputs and final in home._forwards and final != info.name)
            ):
                stale.append(info)
            else:
                described.add(final)
        protos.remove_all(self.body.value_info, stale)

    def _rewrite(self, changed: set[str], affected: set[str]) -> None:
        def renamer(name: str) -> str:
            return self.final_name(name) if name in changed else name

        gone = {id(node) for node in self.dropped}
        is_unchanged = changed.isdisjoint
        for node, reads, writes in zip(self.nodes, self.reads, self.writes, strict=True):
            if not (is_unchanged(reads) and is_unchanged(writes)) and id(node) not in gone:
                rename_in_node(node, renamer)
        self._drop_stale_types(affected)
        rename_declarations(self.body, renamer)


class Namespace:
    """The main graph or one function, with all its subgraphs. `commit` puts it out of date."""

    def __init__(self, model: ModelProto, function: FunctionProto | None = None) -> None:
        self.model = model
        self.function = function
        self.owner = model if function is None else function
        self.lists_initializers = model.ir_version < FREE_INITIALIZERS
        self.scopes: list[Scope] = []  # each before those inside it
        self.root = Scope(self, model.graph if function is None else function, None)
        if function is None:
            attached = protos.training_graphs(model)
        else:
            attached = protos.graphs_in(function.attribute_proto)
        self.root.children += [Scope(self, graph, self.root) for graph in attached]
        self._bindings = [
            binding
            for info in (model.training_info if function is None else ())
            for binding in (*info.initialization_binding, *info.update_binding)
        ]
        self.trained = {binding.key for binding in self._bindings}

    @cached_property
    def names(self) -> Names:
        names = Names([""])
        for scope in self.scopes:
            names.taken.update(scope.definitions, scope.outputs, *scope.reads)
            names.taken.update(scope.new_names.values())
            names.taken.update(info.name for info in scope.body.value_info)
        return names

    @cached_property
    def standard_opset(self) -> int:
        owners = itertools.chain((self.owner, self.model), self.model.functions)
        return next(filter(None, (protos.opsets_of(owner).get("") for owner in owners)), 13)

    def import_standard_operators(self) -> None:
        if "" not in protos.opsets_of(self.owner):
            self.owner.opset_import.add(domain="", version=self.standard_opset)

    def _clear_the_way(self) -> set[str]:
        """Rename each inner value that would clash with an outer one. Returns the names claimed."""
        claims: dict[Scope, set[str]] = {}
        for scope in self.scopes:
            for outer in scope.around():
                for name in scope.definitions if claims[outer] else ():
                    is_claimed = scope.new_names.get(name, name) in claims[outer]
                    if is_claimed and name not in scope._forwards:
                        scope.move_aside(name)
            widened = scope.widened - scope.new_names.keys() - scope._forwards.keys()
            claims[scope] = widened.union(scope.new_names.values())
        return set().union(*claims.values())

    def commit(self) -> None:
        claimed = self._clear_the_way()
        changed = {name for s in self.scopes for name in (*s.new_names, *s._forwards, *s._lost)}
        if changed:
            affected = changed | claimed
            for scope in self.scopes:
                scope._rewrite(changed, affected)
            # A binding names values of the main graph, or of a training graph.
            homes = [self.root, *(s for s in self.root.children if s.holder is None)]
            final = {old: new for s in homes for old, new in s.new_names.items()}
            for field in ("key", "value"):
                _rename_field(self._bindings, field, lambda name: final.get(name, name))
        self.drop_nodes()

    def without_reused_names(self) -> "Namespace":
        """This namespace, once no subgraph defines a name that a graph around it has."""
        if not self.root.children:
            return self
        for scope in self.scopes:
            scope.widened.update(scope.definitions)
        self.commit()
        return Namespace(self.model, self.function)

    def drop_nodes(self) -> None:
        for scope in self.scopes:
            protos.remove_all(scope.body.node, scope.dropped)
            scope.dropped.clear()


def namespaces(model: ModelProto) -> list[Namespace]:
    """The namespace of the main graph, and then that of each function."""
    return [Namespace(model), *(Namespace(model, function) for function in model.functions)]
