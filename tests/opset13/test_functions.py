"""Each call of a module that becomes an ONNX function is right, however the calls differ."""

import pytest
import torch

from opset13 import oracle
from opset13.examples import counts, traced
from support import served_by

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Inner(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return tuple(oracle.leaves(self.function(*arguments)))


class Twice(torch.nn.Module):
    """Calls one module on `x`, and then on `change(x)`."""

    def __init__(self, case, change):
        super().__init__()
        self.inner = Inner(oracle.function_of(case.code, len(case.inputs)))
        self.change = oracle.function_of(change, 1)

    def forward(self, x, *rest):
        return *self.inner(x, *rest), *self.inner(self.change(x), *rest)


def export(case, change):
    arguments = case.arguments(case.traced_sizes)
    options = {"export_modules_as_functions": {Inner}, **case.options}
    return oracle.export_module(Twice(case, change), arguments, 17, **options)


def assert_right(case, change, model):
    runner, module = oracle.load(model), Twice(case, change)
    for sizes in (case.traced_sizes, dict.fromkeys(case.traced_sizes, 5)):
        arguments = case.arguments(sizes)
        feed = dict(zip(case.names, arguments, strict=True))
        oracle.assert_computes(runner, feed, module(*arguments), case.tolerance)


CASES = [
    traced("x.tile(1, 2)", (2, 3)),
    traced("x.tile(1, 2)", ("2a", 3)),
    traced("x.tile(2)", ("2a", 3)),
    traced("x.tile(2, 1, 2)", (2, 3)),
    traced("x.tile(x.size(0))", ("2a", 3)),
    traced("x.repeat_interleave(y, -1)", (2, "3a"), counts("3a")),
    traced("x.repeat_interleave(y, -1)", (2, 5), counts("5a")),
]
CHANGES = ["x + 1", "x.tile(1, 1, 1)", "torch.cat([x, x])", "x.long()"]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_calls_of_one_module_may_differ_in_rank_size_and_type(case, change):
    with served_by("opset13_rules"):
        assert_right(case, change, export(case, change))
