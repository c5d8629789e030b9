"""Tracing reaches into Dynamo, and must fail safe where that is built in another way."""

import importlib

import pytest
import torch
from torch._dynamo.variables.higher_order_ops import MapHigherOrderVariable
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close

import lowerkit
from lowerkit.higher_order_ops._traced import choice, graph_repair
from lowerkit.higher_order_ops.map import map as map_
from support import maps
from support.maps import Model, loop

stock = importlib.import_module("torch._higher_order_ops.map")
X = torch.ones(3, 2)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda p: p.delattr(ShapeEnv, "ignore_fresh_unbacked_symbols"), "ignore_fresh"),
        (lambda p: p.setattr(MapHigherOrderVariable, "_call_function", len), "too many"),
    ],
    ids=["attribute", "signature"],
)
def test_an_unknown_dynamo_is_left_to_stock(change, cause, monkeypatch):
    with monkeypatch.context() as changed:
        change(changed)
        with pytest.warns(RuntimeWarning, match=cause):
            record, compile_and_record = choice._choose()
    monkeypatch.setattr(choice, "record", record)
    monkeypatch.setattr(choice, "compile_and_record", compile_and_record)
    model = Model(maps.plain, stock.map)
    with lowerkit.patched("map"):
        program = torch.export.export(model, (X,)).module()
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert_close([program(X), compiled(X)], [Model(maps.plain, loop)(X)] * 2)
        with pytest.raises(RuntimeError, match="cannot be 0"):
            torch.export.export(model, (X[:0],))


def test_a_call_that_dynamo_records_past_us_is_refused(monkeypatch):
    monkeypatch.delattr(graph_repair._RepairedMap, "_call_function")
    with pytest.raises(RuntimeError, match="Dynamo has recorded the call in another way"):
        torch.export.export(Model(maps.plain, map_), (X,))


def test_a_kernel_with_an_unknown_argument_is_declined(monkeypatch):
    monkeypatch.setattr(stock, "map_dense", lambda f, xs, pos_args, reverse=False: None)
    with pytest.warns(RuntimeWarning, match="map_dense also takes reverse"):
        lowerkit.patch("map")
