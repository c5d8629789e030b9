"""Each fix is needed, is counted, and gives eager PyTorch's result."""

import re
from pathlib import Path

import pytest

import lowerkit
from lowerkit import _C
from lowerkit.onnx._fixes import folds, rewrites
from onnx_fixes import samples
from onnx_fixes.examples import EXAMPLES
from onnx_fixes.judge import Verdict, judge
from support.hosts import has, needs

pytestmark = needs("torch>=2.13", "the fixes stay off with older releases")
CASES = [case for cases in EXAMPLES.values() for case in cases]
IS_PINNED = has("torch==2.13.0")


def outcomes():
    """By label. The static cases share an export."""
    static = [case for case in CASES if not case.dynamic_axes]
    groups = [static, *([case] for case in CASES if case.dynamic_axes)]
    return {x.label: y for group in groups for x, y in zip(group, judge(group), strict=True)}


def test_every_example_is_right_and_every_rule_is_reached(monkeypatch):
    rules, reached, apply = _C.fix_list(), set(), _C.fix_apply

    def noting(number, *arguments):
        if (made := apply(number, *arguments)) is not None:
            reached.add(number)
        return made

    monkeypatch.setattr(_C, "fix_apply", noting)
    with lowerkit.patched("onnx", "onnx_fixes"):
        found = outcomes()
        counted = lowerkit.status()["onnx_fixes"].fixes
    assert {x: y for x, y in found.items() if y.verdict is not Verdict.RIGHT} == {}
    if IS_PINNED:
        assert EXAMPLES.keys() - counted.keys() == set()
        missed = [rule for number, rule in enumerate(rules) if number not in reached]
        assert [rule for rule in missed if rule[0] != "exact_attention"] == []


@needs("torch==2.13.0", "later releases mend some")
@pytest.mark.sweep
def test_stock_gets_no_example_right():
    with lowerkit.patched("onnx"):
        right = [x for x, y in outcomes().items() if y.verdict is Verdict.RIGHT]
    assert right == ["random_draws 2"]  # of a draw, only the shape is judged


@pytest.mark.parametrize("name", ["amax", "roll"])
def test_torchs_samples_of_an_operator(name):
    with lowerkit.patched("onnx", "onnx_fixes"):
        found = samples.outcomes_of(samples.operators()[name])
    assert [x for x in found if x[1].verdict in (Verdict.WRONG, Verdict.INVALID)] == []
    assert sum(outcome.verdict is Verdict.RIGHT for _, outcome in found) > 10


def test_the_docs_list_every_fix():
    page = (Path(__file__).parents[2] / "docs" / "differences.md").read_text(encoding="utf-8")
    guarded = [name for name, _ in (*rewrites.GUARDS.values(), *folds.GUARDS.values())]
    names = {*EXAMPLES, *guarded, *(name for name, _, _ in _C.fix_list())}
    assert names - set(re.findall(r"`(\w+)`", page)) == set()
