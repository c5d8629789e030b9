"""Exports a model with stock and with lowerkit, and compares all that can be observed."""

import os
import re
import warnings
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree

import lowerkit
from lowerkit._verify import programs
from support import hosts

IS_SWEEP = bool(os.environ.get("LOWERKIT_TEST_SWEEP"))
needs_replay = hosts.needs("torch>=2.13", "the hooks on tracing decline on older releases")


def sample(cases, count):
    """All cases in `make sweep`, and otherwise this many, evenly spread."""
    cases = list(cases)
    return cases if IS_SWEEP else cases[:: -(-len(cases) // count)]


def all_axes(args):
    def axes(x):
        return [torch.export.Dim.AUTO] * x.dim() if isinstance(x, torch.Tensor) else None

    return _pytree.tree_map(axes, args)


class Outcome(NamedTuple):
    programs: list
    replayed: int  # by the hook `replay`
    left: dict  # to stock, by reason
    error: str | None


def _run(export, table, guards):
    FakeTensorMode.cache_clear()
    torch._dynamo.reset()
    torch.manual_seed(0)
    made, error = [], None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            made.append(export())
            if guards and [*dict.fromkeys(guards)] == [*dict.fromkeys(made[0]._guards_code)]:
                made[0]._guards_code = guards
            made.append(made[0].run_decompositions(table and table()))
        except Exception as raised:
            text = re.sub(r"0x[0-9a-f]+|(?<=<eval_with_key>)\.\d+", "", str(raised))
            error = f"{type(raised).__name__}: {text}"
    return made, error, [(w.category, str(w.message), w.filename, w.lineno) for w in caught]


def _replay_counts():
    status = lowerkit.status()["export"].hooks["replay"]
    return status.calls, dict(status.fallback_reasons)


def like_stock(model, args, kwargs=None, *, table=None, may_fail=False, repeats=False, **options):
    """Asserts that both programs, the error and the warnings are stock's.

    With `repeats`, our program lists each guard as often as stock's, before it is decomposed.
    """

    def export():
        return torch.export.export(model, args, kwargs, **options)

    lowerkit.unpatch()
    runs = []
    for is_patched in (False, True):  # from one line, which stack traces may show
        if is_patched:
            lowerkit.patch("export")
            calls, reasons = _replay_counts()
        guards = repeats and runs and runs[0][0] and runs[0][0][0]._guards_code
        runs.append(_run(export, table, guards))
    replayed, left = _replay_counts()
    lowerkit.unpatch()
    (expected, stock_error, stock_warnings), (made, error, warned) = runs
    assert error == stock_error
    assert may_fail or error is None, error
    # torch gives some warnings once in a process, and stock ran first.
    assert warned == [
        warning
        for warning in stock_warnings
        if warning in warned or stock_warnings.count(warning) > 1
    ]
    for ours, stock in zip(made, expected, strict=True):
        differences = programs.differences(ours, stock)
        assert not differences, "\n".join(differences[:5])
    left = {why: count - reasons.get(why, 0) for why, count in left.items()}
    return Outcome(made, replayed - calls, {why: n for why, n in left.items() if n}, error)


class Function(torch.nn.Module):
    """A module that computes `function(module, *inputs)`, and has these members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)
