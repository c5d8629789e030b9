"""A user's own passes, and the verifiers: they see and say what they do with stock."""

import copy
import logging
import threading

import pytest
import torch
from executorch import exir
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass, NodeMetadata, PassResult
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import lowerkit
from support.hosts import has
from support.lowerings import lowers_like_stock, steps_like_stock, whole
from support.programs import Function

_edge = ops.edge.aten


def network():
    def compute(m, x):
        for _ in range(3):
            x = (m.linear(x).sin() + x).view(-1, 2, 2).flatten(1)
        return x

    return Function(compute, linear=nn.Linear(4, 4)), (torch.randn(3, 4),)


class Diarist(ExportPass):
    """Notes all that it is shown, and replaces every second sine."""

    def __init__(self):
        super().__init__()
        self.seen, self.sines = [], 0

    def placeholder(self, name, arg, meta):
        self.seen.append((name, str(arg.shape), self.node_debug_str))
        return super().placeholder(name, arg, meta)

    def call_operator(self, op, args, kwargs, meta):
        self.sines += op == _edge.sin.default
        if op == _edge.sin.default and self.sines % 2:
            wide = super().call_operator(_edge.cat.default, ([args[0], args[0]], 1), {}, meta)
            op, args = _edge.slice_copy.Tensor, (wide, 1, 2, 6)
        value = super().call_operator(op, args, kwargs, meta)
        self.seen.append((str(op), str(value.data), self.node_debug_str, sorted(meta.data)))
        return value


def widen(module):
    """Changes a type in place, and leaves it to a retrace to bring the values up to date."""
    [first, *_] = module.graph.find_nodes(op="call_function", target=_edge.sin.default)
    first.target, first.kwargs = (
        ops.edge.dim_order_ops._to_dim_order_copy.default,
        {"dtype": torch.float64},
    )
    module.recompile()
    assert "float64" in module.code
    return ExportPass()(module)


def scribble(module):
    """Changes a recorded value in place. A retrace must not keep it."""
    for node in module.graph.find_nodes(op="call_function", target=_edge.sin.default):
        node.meta["val"].unsqueeze_(0)
    return ExportPass()(module)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_passes_that_keep_state_and_change_values(is_dynamic):
    def lower(program):
        diarist = Diarist()
        yield (edge := exir.to_edge(program))
        yield (edge := edge.transform([ExportPass(), scribble, diarist, diarist]))
        yield diarist.seen
        yield edge.to_executorch()

    dynamic = (({0: torch.export.Dim("rows", max=8)},),) if is_dynamic else None
    lowers_like_stock(*network(), lower, dynamic=dynamic)


def retraced(program, *passes, **options):
    yield (edge := exir.to_edge(program, **options))
    yield edge.transform([ExportPass(), ExportPass(), *passes])


def test_sizes_from_the_data_of_equal_calls_stay_apart():
    def compute(_, x, y):
        total, few, many = (x + y).sum(), x.sum(), y.sum()
        signs = [each > 0 for each in (total * x, x, y)]
        few, many = few.item(), many.item()
        torch._check(few <= 3)
        torch._check(many >= 5)
        return signs[0] * few + many, signs[1].nonzero(), signs[2].nonzero()

    args = torch.tensor([1, 0]), torch.tensor([4, 4])
    assert lowers_like_stock(Function(compute), args, retraced).served["verified_calls"]


def test_a_pass_that_chooses_another_kernel_gets_its_result():
    def plainly(module):
        with sdpa_kernel(SDPBackend.MATH):
            return ExportPass()(module)

    attend = torch.ops.aten.scaled_dot_product_attention.default
    config = exir.EdgeCompileConfig(preserve_ops=[attend])
    lowers_like_stock(
        Function(lambda _, x: attend(x, x, x).sin()),
        (torch.ones(2, 4, 3, 8).transpose(1, 2),),
        lambda program: retraced(program, plainly, compile_config=config),
    )


class Repeating(ExportPass):
    """Makes two cosines of a sine. The second has the metadata of the first, with its value."""

    def call_operator(self, op, args, kwargs, meta):
        if op != _edge.sin.default:
            return super().call_operator(op, args, kwargs, meta)
        first = super().call_operator(_edge.cos.default, args, kwargs, meta)
        return super().call_operator(_edge.cos.default, (first,), {}, NodeMetadata(first.node.meta))


def from_a_result(module):
    """Takes an input's value from a call like that which uses it, as a partition's input does."""
    [sine] = module.graph.find_nodes(op="call_function", target=_edge.sin.default)
    sine.args[0].meta["val"] = sine.meta["val"]
    return ExportPass()(module)


@pytest.mark.parametrize("change", [Repeating(), from_a_result], ids=["a result's", "an input's"])
def test_a_node_with_a_copy_of_other_metadata_gets_a_value_of_its_own(change):
    model = Function(lambda _, x: x.sin())
    lowers_like_stock(model, (torch.ones(3),), lambda program: retraced(program, change))


class Refusing(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        if op == _edge.sin.default:
            raise LookupError("no sines here")
        return super().call_operator(op, args, kwargs, meta)


def _without_a_value(module):
    del module.graph.find_nodes(op="call_function", target=_edge.sin.default)[-1].meta["val"]
    return PassResult(module, True)


def _with_a_wrong_type(module):
    last = module.graph.find_nodes(op="call_function", target=_edge.sin.default)[-1]
    last.meta["val"] = last.meta["val"].to(torch.int32)
    return PassResult(module, True)


def _with_an_aten_operator(module):
    last = module.graph.find_nodes(op="call_function", target=_edge.sin.default)[-1]
    last.target = torch.ops.aten.sin.default
    return PassResult(module, True)


def _with_a_wrong_shape(module):
    last = module.graph.find_nodes(op="call_function", target=_edge.view_copy.default)[-1]
    last.update_arg(1, [5, 5])
    return PassResult(module, True)


def _out_of_order(module):
    last = module.graph.find_nodes(op="call_function", target=_edge.sin.default)[-1]
    last.args[0].prepend(last)
    return ExportPass()(module)


FAULTS = {
    "no sines here": Refusing(),
    "missing val field": _without_a_value,
    "dtype": _with_a_wrong_type,
    "is not an Edge operator": _with_an_aten_operator,
    "invalid for input of size": _with_a_wrong_shape,
    "referenced nonexistent value": _out_of_order,
    "mismatched dtypes": widen,
}


@pytest.fixture(scope="module")
def edge():
    return exir.to_edge(torch.export.export(*network()))


@pytest.mark.parametrize("message", FAULTS)
def test_what_stock_refuses_is_refused_in_its_words(edge, message):
    """Each fault is in the last of several equal calls, after the others were found right."""

    def steps():
        yield copy.deepcopy(edge).transform([ExportPass(), FAULTS[message]])

    assert message in "".join(steps_like_stock(steps, may_fail=True).error)


def test_debug_messages_still_show_the_graph(caplog):
    with lowerkit.patched("executorch"), caplog.at_level(logging.DEBUG):
        list(whole(torch.export.export(*network())))
    [first, *_] = (text for text in caplog.messages if text.startswith("Partitioned graph module"))
    assert ("graph():" if has("executorch>=1.6") else "def forward") in first


def test_outside_a_lowering_and_on_other_threads_a_pass_meets_stock(edge):
    def served():
        return lowerkit.status()["executorch"].hooks["retrace"].calls

    def elsewhere(module):
        before = served()
        thread = threading.Thread(target=ExportPass(), args=[copy.deepcopy(module)])
        thread.start()
        thread.join()
        counts.append(served() - before)
        return ExportPass()(module)

    counts = []
    with lowerkit.patched("executorch"):
        before = served()
        ExportPass()(edge.exported_program().graph_module)
        assert served() == before
        edge.transform([elsewhere])
        assert (counts, served() > before) == ([0], True)
