"""XNNPACK's patterns are exported only for a graph that could hold one."""

import importlib

import pytest
import torch
from torch import nn

from lowerkit._hooks.executorch import xnnpack_patterns
from support import served_by
from support.lowerings import lowers_like_stock, method_of, whole
from support.programs import Function


def maker_of(patterns):
    return getattr(
        importlib.import_module(f"{xnnpack_patterns._GRAPHS}.{patterns.module}"), patterns.maker
    )


@pytest.mark.sweep
def test_each_pattern_has_a_mark_and_a_seeded_script_draws_stock_s_numbers(monkeypatch):
    program = torch.export.export(Function(lambda _, x: x + x), (torch.ones(2),))

    def state_after_lowering():
        torch.manual_seed(0)
        list(whole(program))
        return torch.get_rng_state()

    makers = [maker_of(patterns) for patterns in xnnpack_patterns.PATTERNS]
    for maker in makers:
        maker.cache_clear()
    monkeypatch.setattr(xnnpack_patterns, "_drawn", set())
    with served_by("xnnpack_patterns"):
        ours = state_after_lowering()
    assert not any(maker.cache_info().currsize for maker in makers)
    for module in {importlib.import_module(maker.__module__) for maker in makers}:
        for function in vars(module).values():
            getattr(function, "cache_clear", int)()
    assert torch.equal(ours, state_after_lowering())
    for patterns, maker in zip(xnnpack_patterns.PATTERNS, makers, strict=True):
        for pattern in maker():
            nodes = getattr(pattern, "graph", pattern).nodes
            assert patterns.marks & {getattr(node.target, "__name__", "") for node in nodes}


def test_a_resize_is_still_found():
    resize = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
    model, x = Function(lambda m, x: m.resize(x), resize=resize), torch.randn(1, 3, 4, 4)
    torch.testing.assert_close(method_of(lowers_like_stock(model, (x,)).last)(x), model(x))
