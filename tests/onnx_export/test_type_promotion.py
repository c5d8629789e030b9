"""Type promotion from recorded values gives the graph that stock gets by running it again."""

import logging
import re

import pytest
import torch
from torch.onnx._internal.exporter import _fx_passes
from torch.utils import _pytree

import lowerkit
from lowerkit._hooks.contract import export_scope
from onnx_export import kit
from support.onnx_files import Computed

pytestmark = kit.needs_new_hosts
INPUTS = torch.ones(3, 4), torch.ones(3, 4, dtype=torch.int32), torch.ones(4, dtype=torch.half)


def promoting(function, inputs=INPUTS, dynamic=False):
    """A step that traces anew, since the pass changes the graph and counts up its symbols."""

    def describe(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, str(value.shape), str(value.stride())
        return str(value)

    def step():
        rows = {0: torch.export.Dim.DYNAMIC}
        shapes = {"inputs": (rows, rows, None)} if dynamic else None
        model = Computed(lambda _, *args: function(*args))
        root = torch.export.export(model, inputs, dynamic_shapes=shapes).graph_module
        _fx_passes.insert_type_promotion_nodes(root)
        nodes = [node for module in root.modules() for node in module.graph.nodes]
        # The call stacks name torch's generated files, which it numbers through the process.
        stacks = [re.sub(r"key>\.\d+", "", node.meta.get("stack_trace", "")) for node in nodes]
        return {
            "stacks": stacks,
            "graph": "\n".join(node.format_node() for node in nodes),
            "values": [_pytree.tree_map(describe, node.meta.get("val")) for node in nodes],
            "meta": [sorted(node.meta) for node in nodes],
        }

    return step


def mixed(x, n, h):
    """Calls of one operator that differ only in what its rule reads."""
    sums = [x + x, x + n, x + x, n + n, n + 2, n + 2.5, n + 2, x + h, h + x[0, 0], h + x[0], h + h]
    quotients = [n.div(n, rounding_mode=mode) for mode in ("floor", None, "trunc", None)]
    totals = [x.sum(0), n.sum(0), n.sum(0, dtype=torch.int32), h.sum(0, dtype=torch.float32)]
    return *sums, *quotients, *totals, (n > 0).where(n > 1, x), n.t().sin().t(), n * x.shape[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_casts_are_stocks(dynamic):
    found = kit.same_as_stock(promoting(mixed, dynamic=dynamic), "type_promotion")
    assert found.result["graph"].count("convert_element_type.default") > 8
    assert "scalar_tensor" in found.result["graph"]
    assert found.served > 25


def test_a_size_that_depends_on_data_gets_stocks_symbols():
    def function(x, n, h):
        places = (x + n).nonzero()
        return places * 1.5, places + h[0], x.sum() * n.max().item()

    found = kit.same_as_stock(promoting(function), "type_promotion")
    assert any("depends on data" in reason for reason in found.left)


def test_branches_and_custom_operators_run_as_in_stock():
    def function(x, n, h):
        doubled = torch.ops.promoted.double(x + n) + h
        return torch.cond(x.sum() > 0, torch.add, torch.mul, (doubled, n)) + n

    with torch.library._scoped_library("promoted", "DEF") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", lambda x: x * 2, "CompositeExplicitAutograd")
        found = kit.same_as_stock(promoting(function), "type_promotion")
    assert found.left["the operator is custom or of higher order"] == 2


def test_a_log_of_each_decision_is_whole():
    with kit.log_level("torch.onnx._internal.fx.passes.type_promotion", logging.INFO):
        found = kit.same_as_stock(promoting(lambda x, n, h: x + x + x + n), "type_promotion")
    assert len(found.said) == 6


def test_a_graph_that_writes_is_left_to_stock():
    step = promoting(lambda x, n, h: (x + n).t_() + 1)
    expected = step()
    with lowerkit.patched("onnx"), export_scope():
        assert step() == expected
        hook = lowerkit.status()["onnx"].hooks["type_promotion"]
    assert "the graph writes to a tensor" in hook.fallback_reasons
