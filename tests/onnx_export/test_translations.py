"""A repeated call gets the nodes, names and metadata that stock's translation gives it."""

import logging
import math
import warnings

import onnx_ir as ir
import onnxscript
import pytest
import torch
from torch.nn import functional

import lowerkit
from onnx_export import kit
from support import served_by
from support.onnx_files import Computed

pytestmark = kit.needs_new_hosts
op, aten = onnxscript.opset18, torch.ops.aten
HOOK = "repeated_translations"


def twice(function, *inputs, dynamic_shapes=None):
    model = Computed(lambda _, *args: (function(*args), function(*args)))
    return kit.prepared(model, inputs, dynamic_shapes and {"inputs": dynamic_shapes})


def compare(program, *hooks, may_raise=False, **options):
    table = kit.registry(**options)

    def step():
        return kit.described(kit.translated(program, table))

    return kit.same_as_stock(step, *hooks or [HOOK], may_raise=may_raise)


@pytest.fixture(scope="module")
def attention():
    def function(x):
        q, k, v = x.view(x.shape[0], -1, 2, 12).transpose(1, 2).chunk(3, -1)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return functional.layer_norm(mixed, [4]).topk(2)[1][..., 1:].clone(), x.unbind(2)[3]

    return twice(function, torch.ones(3, 5, 24), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


@pytest.mark.parametrize("opset", [18, 23])
def test_repeats_get_stocks_nodes(attention, opset):
    assert compare(attention, opset=opset).served >= 10


def test_each_node_has_its_calls_metadata(attention):
    assert compare(attention, "node_metadata").served > 20


def test_signatures_come_from_a_table(attention):
    assert compare(attention, "operator_signatures").served > 20


def test_arguments_that_are_equal_and_not_the_same_are_told_apart():
    def function(x, y):
        fills = [torch.full((2,), fill) for fill in (0.0, -0.0, 0, False, 1, True, 1.0)]
        pads = [functional.pad(x, (1, 1), value=fill) for fill in (0.0, -0.0, math.nan, math.inf)]
        scaled = [torch.add(x, y, alpha=alpha) for alpha in (1, 2, 2.0, math.nan)]
        return *fills, *pads, *scaled, x * x, x * y, y * x, x.int().abs(), x.abs(), x[0].abs()

    found = compare(twice(function, torch.ones(2, 2), torch.zeros(2, 2)))
    assert any("NaN" in reason for reason in found.left)


def test_each_branch_has_its_own_constants():
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y[1:] * 3 * 3, lambda y: y[:3] * 3, (x * 3,))

    with lowerkit.patched("map"):  # which has the hook that mends the version of a branch
        assert compare(twice(function, torch.ones(4))).served


def test_complex_numbers():
    assert compare(twice(lambda x: (x * x + 1j).abs(), torch.ones(2, dtype=torch.cfloat))).served


def test_a_custom_lowering_is_called_for_each_node():
    calls = []

    def counting(self):
        calls.append(self.name)
        warnings.warn("slow", stacklevel=1)
        return op.LeakyRelu(self, alpha=float(len(calls) % 2))

    program = twice(lambda x: x.relu().sin(), torch.ones(2))
    found = compare(program, custom={aten.relu.default: counting})
    assert (len(calls), len(found.said)) == (4, 2)
    assert found.left == {"the lowering is a custom one": 2}


def test_a_lowerings_error_is_stocks():
    program = twice(lambda x: x.sin(), torch.ones(2, 2))
    *_, last, _ = program.graph.nodes
    with program.graph.inserting_after(last):
        program.graph.call_function(aten.gelu.default, (last, "tanh", "one too many"))
    found = compare(program, may_raise=True)
    assert "Error when calling function" in found.result[1][1]


def test_a_node_without_a_module_stack_warns_as_often_as_in_stock():
    program = twice(lambda x: x[1:], torch.ones(4))
    del next(n for n in program.graph.nodes if n.op == "call_function").meta["nn_module_stack"]
    assert len(compare(program, "node_metadata").said) > 1


def test_a_debug_log_gets_each_step_from_stock(attention):
    with kit.log_level("onnx_ir", logging.DEBUG), lowerkit.patched("onnx"):
        before = lowerkit.status()["onnx"].hooks[HOOK].calls
        with kit.export_scope():
            kit.translated(attention)
        assert lowerkit.status()["onnx"].hooks[HOOK].calls == before


def test_a_copy_shares_nothing_that_can_change():
    program = twice(lambda x: x[1:], torch.ones(4))
    with served_by(HOOK), kit.export_scope():
        nodes = list(kit.translated(program).graph)
    attributes = [attribute for node in nodes for attribute in node.attributes.values()]
    tensors = [a.value.raw for a in attributes if a.type == ir.AttributeType.TENSOR]
    parts = [*attributes, *tensors, *(node.metadata_props for node in nodes)]
    assert len(set(map(id, parts))) == len(parts)
