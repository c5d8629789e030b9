"""Sizes that differ only in their symbols share work, and new facts about a symbol are heeded."""

import random

import pytest
import sympy
import torch
from torch.fx.experimental import _config
from torch.utils._sympy.functions import FloorDiv, Max

import lowerkit
from lowerkit._hooks.contract import export_scope
from support import served_by
from support.programs import Function, like_stock, needs_replay, sample

pytestmark = needs_replay

AUTO = torch.export.Dim.AUTO


def calls_of(hook):
    return lowerkit.status()["export"].hooks[hook].calls


def attend_to_caches(_, x, caches):
    grown = []
    for cache in caches:
        grown.append(keys := torch.cat([cache, x], 1))
        x = (x @ keys.transpose(1, 2)).softmax(-1) @ keys
    return x, grown


@pytest.mark.parametrize("as_onnx_does", sample([True, False], 1))
def test_each_cache_has_symbols_of_its_own(as_onnx_does):
    args = torch.ones(2, 3, 4), [torch.ones(2, 5, 4) for _ in range(3)]
    axes = {0: AUTO, 1: AUTO}
    before = calls_of("renamed_symbols")
    with _config.patch(backed_size_oblivious=as_onnx_does):
        like_stock(
            Function(attend_to_caches),
            args,
            dynamic_shapes=((axes, [axes] * 3),),
            prefer_deferred_runtime_asserts_over_guards=as_onnx_does,
        )
    assert calls_of("renamed_symbols") > before + 50


FACTS = {
    "a value": lambda x, y: x.shape[0] == 6,
    "another symbol": lambda x, y: x.shape[0] == y.shape[0],
    "a range": lambda x, y: x.shape[0] > 4,
    "a divisor": lambda x, y: x.shape[0] % 2 == 0,
    "an axiom": lambda x, y: x.shape[0] < 2 * y.shape[0],
    "none of its symbols": lambda x, y: y.shape[0] > 4,
}


@pytest.mark.parametrize("fact", sample(FACTS, 3))
def test_a_call_after_a_new_fact_gives_stocks_result(fact):
    def compute(_, x, y):
        results = []
        for turn in range(6):
            if turn == 3:
                torch._check(FACTS[fact](x, y))
            results += x.t().cos(), x.narrow(0, 0, x.shape[0] // 2 * 2).sin()
        return results

    args = torch.ones(6, 2), torch.ones(6)
    before = calls_of("fake_results")
    like_stock(Function(compute), args, dynamic_shapes=(({0: AUTO}, {0: AUTO}),))
    assert calls_of("fake_results") > before


def test_making_a_tensor_adds_no_guard():
    """Nothing that is known bounds these sizes, so a check of them would add one."""

    def compute(_, x):
        rows = x.shape[0] * x.shape[1] // x.shape[2]
        return [x.new_ones(rows - 1, x.shape[2] - 1).t().clone() for _ in range(4)]

    before = calls_of("fake_results")
    like_stock(Function(compute), (torch.ones(4, 6, 3),), dynamic_shapes=(([AUTO] * 3,),))
    assert calls_of("fake_results") > before


def comparisons(seed):
    rng = random.Random(seed)
    symbols = sympy.symbols("s7 s13 s20", positive=True, integer=True)
    symbols += sympy.symbols("u0 u1", integer=True)
    forms = [
        *(lambda a, b: a, lambda a, b: a + b, lambda a, b: a * b, lambda a, b: 2 * a - b),
        *(lambda a, b: Max(a, b), lambda a, b: FloorDiv(a, 2), lambda a, b: sympy.Integer(1)),
    ]
    sides = [rng.choice(forms)(*rng.choices(symbols, k=2)) for _ in range(600)]
    kinds = [rng.choice([sympy.Ge, sympy.Lt, sympy.Eq]) for _ in range(300)]
    return [kind(sides.pop(), sides.pop()) for kind in kinds]


def test_comparisons_are_sympys():
    import torch.export._trace  # noqa: F401

    expected = comparisons(0)
    with served_by("renamed_symbols"), export_scope():
        assert comparisons(0) == expected


def test_a_view_that_outgrows_its_storage_enlarges_it_as_in_stock():
    def compute(_, x):
        return [x.cos().sin().as_strided((x.shape[0], 9), (9, 1)).tan() for _ in range(4)]

    before = calls_of("trial_tensors")
    like_stock(Function(compute), (torch.ones(3, 4),), dynamic_shapes=(({0: AUTO},),))
    assert calls_of("trial_tensors") > before
