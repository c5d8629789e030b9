"""The module's names, and where the target installs them."""

import inspect
import sys

import onnx
import pytest
import torch
import torch.onnx.symbolic_opset13 as public
from torch.onnx._internal.torchscript_exporter import (
    jit_utils,
    registration,
    symbolic_helper,
    utils,
)
from torch.onnx._internal.torchscript_exporter import symbolic_opset13 as stock

import lowerkit
from lowerkit.onnx import symbolic_opset13
from lowerkit.onnx._opset13 import interpreter
from opset13 import examples, oracle
from support import jit, output_of, served_by

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FUNCTIONS = {
    name: function
    for name, function in vars(stock).items()
    if inspect.isfunction(function) and function.__module__ == stock.__name__
}
SCALAR_SOFTMAX = examples.traced("x.softmax(0)", (), probed=False)


def operators_of(model):
    return [node.op_type for node in onnx.load_from_string(model).graph.node]


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_has_stocks_name_and_signature(name):
    ours = getattr(symbolic_opset13, name)
    assert (ours.__name__, parameters(ours)) == (name, parameters(FUNCTIONS[name]))


def test_no_function_of_stocks_module_runs():
    files = set()
    with served_by("opset13_rules"):
        sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
        try:
            for case in examples.KEPT:
                oracle.export(case)
        finally:
            sys.setprofile(None)
    assert symbolic_opset13.__file__ in files
    assert stock.__file__ not in files


def test_a_function_works_without_the_patch():
    torch.onnx.register_custom_op_symbolic("aten::softmax", symbolic_opset13.softmax, 13)
    try:
        oracle.assert_right(SCALAR_SOFTMAX, oracle.export(SCALAR_SOFTMAX))
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::softmax", 13)


@pytest.mark.parametrize("by", [3, [2, 5]])
def test_tensor_split_takes_a_number_of_outputs(by):
    model, x = examples.export_with_outputs(symbolic_opset13.tensor_split, by, 7, 3)
    oracle.assert_computes(oracle.load(model), {"x": x}, x.tensor_split(by))
    assert model == examples.export_with_outputs(stock.tensor_split, by, 7, 3)[0]


def test_sum_refuses_an_unknown_form():
    with pytest.raises(torch.onnx.errors.OnnxExporterError, match="sum: it has no form with 3"):
        symbolic_opset13.sum(None, 1, 2, 3)


@pytest.mark.parametrize("opset", range(13, 21))
def test_later_opsets_inherit(opset):
    case = examples.traced("x.softmax(0), torch.norm(y, keepdim=True)", (), (2, 3), opset=opset)
    with served_by("opset13_rules", "opset13_vector_norm"):
        oracle.assert_right(case, oracle.export(case))


@pytest.mark.parametrize("opset", range(7, 13))
def test_earlier_opsets_keep_their_bytes(opset):
    case = examples.traced("(x.softmax(-1) + 1).sum(0).split(2)", (2, 5), opset=opset, probed=False)
    with served_by("opset13_nodes", "opset13_look_up", "opset13_signatures", "opset13_value_names"):
        model = oracle.export(case)
    assert model == oracle.export(case)


def test_stocks_helpers_reach_ours(monkeypatch):
    lowered, lower = [], interpreter.lower
    monkeypatch.setattr(interpreter, "lower", lambda *args: lowered.append(args[0]) or lower(*args))

    def symbolic(g, x):
        first, _ = symbolic_helper._unbind_helper(g, x, 0, 2)
        return symbolic_helper._repeat_interleave_split_helper(g, first, 3, 0)[0]

    torch.onnx.register_custom_op_symbolic("aten::relu", symbolic, 13)
    try:
        with served_by("opset13_rules"):
            oracle.export(examples.traced("x.relu()", (2, 3), probed=False))
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::relu", 13)
    assert lowered == ["aten::unbind", "aten::split"]


@pytest.mark.parametrize("registers_first", [True, False])
def test_a_users_function_wins_and_outlives_the_patch(registers_first):
    def register():
        torch.onnx.register_custom_op_symbolic("::softmax", lambda g, x, *_: g.op("Abs", x), 13)

    for step in (register, lambda: lowerkit.patch("opset13"))[:: 1 if registers_first else -1]:
        step()
    try:
        assert operators_of(oracle.export(SCALAR_SOFTMAX)) == ["Abs"]
        lowerkit.unpatch()
        assert operators_of(oracle.export(SCALAR_SOFTMAX)) == ["Abs"]
        lowerkit.patch("opset13")
    finally:
        torch.onnx.unregister_custom_op_symbolic("::softmax", 13)
    oracle.assert_right(SCALAR_SOFTMAX, oracle.export(SCALAR_SOFTMAX))


def test_unpatch_puts_back_the_same_objects():
    owners = stock, public, jit_utils, symbolic_helper, utils, torch._C

    def snapshot():
        groups = registration.registry._registry
        return [
            *(dict(vars(owner)) for owner in (*owners, registration._SymbolicFunctionGroup)),
            {name: dict(group._functions._merged) for name, group in groups.items()},
        ]

    oracle.export(SCALAR_SOFTMAX)
    before = snapshot()
    with lowerkit.patched("opset13"):
        assert public.softmax is stock.softmax is not FUNCTIONS["softmax"]
    assert snapshot() == before


def test_a_hook_whose_host_has_changed_declines_alone(monkeypatch):
    monkeypatch.setattr(jit_utils, "_add_op", lambda context, kind: None)
    with pytest.warns(RuntimeWarning, match="leaves this to stock"):
        lowerkit.patch("opset13")
    status = lowerkit.status()["opset13"]
    states = {name: hook.state for name, hook in status.hooks.items()}
    assert states == dict.fromkeys(states, "active") | {"opset13_nodes": "declined"}
    assert status.declined == f"opset13_nodes: {status.hooks['opset13_nodes'].reason}"
    assert stock.softmax is not FUNCTIONS["softmax"]


def test_our_module_may_be_what_imports_the_host():
    code = """
        import lowerkit
        lowerkit.patch("opset13")
        import lowerkit.onnx.symbolic_opset13
        print(*lowerkit.status()["opset13"][:2])
    """
    assert output_of(code) == "active"


def test_each_graph_is_linted_once_and_a_symbolic_may_ask_for_more(monkeypatch):
    linted, lint = [], torch._C._jit_pass_lint
    monkeypatch.setattr(torch._C, "_jit_pass_lint", lambda g: linted.append(g) or lint(g))

    def symbolic(g, x):
        torch._C._jit_pass_lint(g.graph)
        return g.op("Relu", x)

    torch.onnx.register_custom_op_symbolic("aten::relu", symbolic, 13)
    try:
        with served_by("opset13_lint"):
            oracle.export(examples.traced("x.relu()", (2,), probed=False))
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::relu", 13)
    source, asked, lowered, final = linted
    assert asked is lowered
    assert len({id(source), id(lowered), id(final)}) == 3


def test_a_constant_list_of_tensors_is_still_taken_apart():
    class Joins(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = [torch.ones(2), torch.zeros(2)]

        def forward(self, x, y):
            return x + self.parts[int(y)]

    arguments = torch.ones(2), torch.tensor(1)
    with served_by("opset13_constant_lists"):
        model = oracle.export_module(jit.script(Joins()), arguments)
    assert "SequenceConstruct" in operators_of(model)
    assert model == oracle.export_module(jit.script(Joins()), arguments)
