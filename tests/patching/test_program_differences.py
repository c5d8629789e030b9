"""The comparison of exported programs notices each kind of difference, and changes nothing."""

import copy
import operator
from types import SimpleNamespace

import pytest
import sympy
import torch
from torch.export import Dim
from torch.utils._sympy.value_ranges import ValueRanges

from lowerkit._verify.programs import differences


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = torch.nn.Parameter(torch.ones(4)), torch.ones(4)

    def forward(self, x, y):
        total = torch.add(x, y, alpha=2)
        view = total.view(-1)
        left, right = total.sin(), total.cos()
        chosen = torch.cond(left.sum() > 0, lambda t: t.exp(), lambda t: t.neg(), (right,))
        return chosen * self.weight * self.scale, view


def export():
    inputs, rows = (torch.ones(3, 4), torch.ones(3, 4)), {0: Dim.DYNAMIC}
    return torch.export.export(Net(), inputs, dynamic_shapes=(rows, rows)).run_decompositions({})


@pytest.fixture(scope="module")
def programs():
    ours, stock = export(), export()
    assert differences(ours, stock) == []
    return ours, stock


def parts_of(program):
    nodes = {node.name: node for node in program.graph.nodes}
    value = nodes["sin"].meta["val"]
    return SimpleNamespace(
        **nodes,
        program=program,
        module=program.graph_module,
        total=nodes["sin"].args[0],
        value=value,
        rows=value.shape[0],
        shape_env=value.fake_mode.shape_env,
    )


def reverse(table):
    return dict(reversed(table.items()))


def value(make):
    """Gives the node `sin` another value."""
    return lambda p: (p.sin.meta, "val", make(p))


def entry(key, make):
    return lambda p: (p.sin.meta, key, make(p.sin.meta[key]))


def body(p):
    return p.module.true_graph_0.graph.find_nodes(op="call_function", target=EXP)[0]


def other_target(p):
    signature = copy.deepcopy(p.program.graph_signature)
    signature.input_specs[0].target = "other"
    return p.program, "_graph_signature", signature


def other_guard(p):
    guard = p.shape_env.guards[0]
    return p.shape_env, "guards", [guard, SimpleNamespace(expr=~guard.expr)]


EXP, SIN = torch.ops.aten.exp.default, "nodes > sin > "
VALUE = SIN + "meta > val > "
# The start of the line that reports a change, and what the change sets: an owner, a name, a value.
CHANGES = [
    ("nodes: stock lacks other", lambda p: (p.sin, "name", "other")),
    (SIN + "target: aten.exp.default, and stock has aten.sin", lambda p: (p.sin, "target", EXP)),
    (SIN + "args > [0]: %x", lambda p: (p.sin, "args", (p.x,))),
    ("nodes > add > kwargs > ['alpha']: 2.0", lambda p: (p.total, "kwargs", {"alpha": 2.0})),
    ("nodes > add > users", lambda p: (p.total, "users", reverse(p.total.users))),
    (SIN + "meta: the order is", lambda p: (p.sin, "meta", reverse(p.sin.meta))),
    (SIN + "meta: stock lacks custom", lambda p: (p.sin.meta, "custom", 1)),
    ("nodes > cos > same meta as: sin", lambda p: (p.cos, "meta", p.sin.meta)),
    (SIN + "meta > stack_trace", entry("stack_trace", lambda old: old.replace("sin", "cos"))),
    (SIN + "meta > nn_module_stack: only stock has", entry("nn_module_stack", lambda _: {})),
    (SIN + "meta > seq_nr: that of sin", entry("seq_nr", lambda old: old + 1000)),
    (SIN + "meta > torch_fn > type: builtins.list", entry("torch_fn", list)),
    (
        SIN + "meta > tensor_meta > requires_grad: True",
        entry("tensor_meta", lambda old: old._replace(requires_grad=True)),
    ),
    (
        SIN + "meta > from_node > [0] > from_node[0] > pass: other",
        lambda p: (p.sin.meta["from_node"][0].from_node[0], "pass_name", "other"),
    ),
    (
        "nodes > cos > meta > from_node > same object as: sin",
        lambda p: (p.cos.meta, "from_node", p.sin.meta["from_node"]),
    ),
    (VALUE + "type: torch.Tensor", value(lambda p: torch.ones(3, 4))),
    (VALUE + "dtype: torch.float64", value(lambda p: p.value.double())),
    (VALUE + "device: meta", value(lambda p: p.value.to("meta"))),
    (VALUE + "requires_grad: True", value(lambda p: p.value.detach().requires_grad_())),
    (VALUE + "size: Size(3, 4)", value(lambda p: p.value.new_empty(3, 4))),
    (VALUE + "stride: (8, 1)", value(lambda p: p.value.new_empty_strided((p.rows, 4), (8, 1)))),
    (VALUE + "offset: 4", value(lambda p: p.value.new_empty(p.rows + 1, 4)[1:])),
    (VALUE + "same storage as: add val", value(lambda p: p.total.meta["val"].detach())),
    ("nodes > cos > meta > val > same object as: sin", lambda p: (p.cos.meta, "val", p.value)),
    (
        "nodes > view > meta > val > same storage as: view val, and stock has add val",
        lambda p: (p.view.meta, "val", p.view.meta["val"].clone()),
    ),
    ("module true_graph_0 > nodes > exp > target", lambda p: (body(p), "target", operator.neg)),
    (
        "name counters: stock lacks sin",
        lambda p: (p.module.graph._graph_namespace._base_count, "sin", 7),
    ),
    ("code: ", lambda p: (p.module, "_code", p.module.code + "pass")),
    ("meta: stock lacks ['other']", lambda p: (p.module.meta, "other", 1)),
    ("graph_signature > input_specs > [0] > target: 'other'", other_target),
    ("module_call_graph > [0] > fqn", lambda p: (p.program.module_call_graph[0], "fqn", "other")),
    (
        "range_constraints > [s",
        lambda p: (p.program.range_constraints, p.rows.node.expr, ValueRanges(2, 9)),
    ),
    ("shape_env > guards: stock lacks [1]", other_guard),
    (
        "shape_env > replacements: stock lacks [z]",
        lambda p: (p.shape_env.replacements, sympy.Symbol("z"), sympy.Integer(3)),
    ),
    (
        "state_dict > ['weight'] > elements",
        lambda p: (p.program.state_dict, "weight", torch.nn.Parameter(torch.zeros(4))),
    ),
    ("constants > ['scale'] > elements", lambda p: (p.program.constants, "scale", torch.zeros(4))),
]


@pytest.mark.parametrize(("expected", "change"), CHANGES, ids=[line for line, _ in CHANGES])
def test_a_change_is_reported_with_its_place(programs, monkeypatch, expected, change):
    owner, name, new = change(parts_of(programs[0]))
    (monkeypatch.setitem if isinstance(owner, dict) else monkeypatch.setattr)(owner, name, new)
    found = differences(*programs)
    assert any(line.startswith(expected) for line in found), found


def test_nodes_in_another_order_are_reported(programs):
    p = parts_of(programs[0])
    p.cos.append(p.sin)
    found = differences(*programs)
    p.cos.prepend(p.sin)
    assert found[0].startswith("nodes: the order is")


def test_comparing_leaves_the_shape_env_as_it_was(programs, monkeypatch):
    p = parts_of(programs[0])
    # A chain of replacements, which torch would shorten as soon as it printed a size.
    first, middle, last = p.rows.node.expr, sympy.Symbol("m"), sympy.Symbol("n")
    monkeypatch.setattr(p.shape_env, "replacements", {first: middle, middle: last})
    guards = list(p.shape_env.guards)
    assert any("SymInt(n, hint 3)" in line for line in differences(*programs))
    assert p.shape_env.replacements == {first: middle, middle: last}
    assert p.shape_env.guards == guards
