"""The `map` target serves stock's entry points and exported programs, and leaves no trace."""

import importlib

import pytest
import torch
from functorch.experimental import control_flow
from torch._C import DispatchKey
from torch._higher_order_ops import map as imported_before_patching
from torch.testing import assert_close

import lowerkit
from support import maps, served_by
from support.maps import Model, Pair, loop

stock = importlib.import_module("torch._higher_order_ops.map")
ONES = torch.ones(3, 2)


def snapshot():
    operator = stock.map_impl
    tables = (vars(stock), operator.py_kernels, operator.functorch_table)
    return [stock.map.__code__, *(dict(table) for table in tables)]


def test_every_entry_point_is_served():
    with served_by("map_loop", calls=3):
        for entry in (imported_before_patching, control_flow.map, stock.map):
            assert_close(entry(lambda row: row if row.sum() > 0 else -row, ONES), ONES)


def test_unpatch_brings_stock_back():
    before = snapshot()
    with served_by("map_loop", calls=1):
        stock.map_impl(lambda row: [row * 2], [ONES], [])
    assert snapshot() == before
    calls = lowerkit.status()["map"].calls
    assert_close(stock.map_impl(lambda row: [row * 2], [ONES], []), [ONES * 2])
    assert lowerkit.status()["map"].calls == calls
    with pytest.raises(RuntimeError, match="cannot be 0"):
        stock.map(torch.sin, ONES[:0])


def test_a_changed_host_is_declined(monkeypatch):
    monkeypatch.setitem(stock.map_impl.py_kernels, DispatchKey.CompositeExplicitAutograd, print)
    before = snapshot()
    with pytest.warns(RuntimeWarning, match="map_dense is not the kernel of map_impl"):
        lowerkit.patch("map")
    assert snapshot() == before


def test_stocks_entry_point_under_compile():
    model, x = Model(maps.aliases, imported_before_patching), torch.randn(3, 2)
    with served_by("map_loop", calls=1):
        found = torch.compile(model, backend="eager", fullgraph=True)(x)
    assert_close(found, Model(maps.aliases, loop)(x))


def test_an_exported_program_means_what_the_loop_means():
    x = torch.randn(3, 2)
    program = torch.export.export(Model(maps.plain, stock.map), (x,)).module()

    def derivatives(model):
        return (
            torch.autograd.functional.hessian(lambda v: model(v).sum(), x),
            torch.func.jacfwd(model)(x),
            torch.func.jacrev(model)(x),
            torch.vmap(model)(torch.stack([x, -x])),
        )

    with served_by("map_loop", calls=4):
        assert_close(derivatives(program), derivatives(Model(maps.plain, loop)))
    with served_by("map_loop", calls=1), torch.inference_mode():
        assert_close(program(x), Model(maps.plain, loop)(x))


NAMED = {
    "lone tensors": lambda x, w: stock.map(lambda row, w: row * w, x + 1, w * 2),
    "captured": lambda x, w: stock.map(lambda row: (row.sin(), [row + w]), x),
    "trees": lambda x, w: stock.map(
        lambda row, more: {"a": row["x"] * more[0], "b": Pair(row["y"] + 1, row["y"].cos())},
        {"x": x + 1, "y": x * 2},
        [w + 1],
    ),
    "nested": lambda x, w: stock.map(lambda row: stock.map(torch.exp, row * w), x) + 1,
}


@pytest.mark.parametrize("case", NAMED)
def test_a_backend_sees_stocks_node_names(case):
    def names():
        seen = []

        def backend(module, _):
            seen.extend(node.name for part in module.modules() for node in part.graph.nodes)
            return module

        torch._dynamo.reset()
        torch.compile(NAMED[case], backend=backend, fullgraph=True)(ONES, torch.ones(2))
        return seen

    expected = names()
    with served_by("map_loop"):
        assert names() == expected
