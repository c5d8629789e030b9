"""An operator gets the static sizes that it needs, and never the traced size of one that varies."""

import pytest
import torch

from opset13 import graphs, oracle
from opset13.examples import PADDED, traced
from opset13.graphs import F
from support import jit, served_by
from support.onnx_files import Computed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHUFFLE = "x = x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2)"
RESIZED = f"x = {F}.interpolate(x, size=16)"
NORM = f"{F}.instance_norm(x, eps=0.1)"
POOL = f"{F}.adaptive_avg_pool2d(x, 2)"
BATCH = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}


def assert_right(case, model):
    runner = oracle.load(model)
    runs = list(graphs.runs(case))
    assert len(runs) > 1
    for feed, expected in runs:
        oracle.assert_computes(runner, feed, expected, tolerance=2e-3)


def assert_right_at_any_batch(module, shape, model):
    runner = oracle.load(model)
    for batch in (1, 2, 5):
        x = torch.randn(batch, *shape)
        oracle.assert_computes(runner, {"x": x}, module(x).detach(), tolerance=2e-3)


@pytest.mark.parametrize(
    ("code", "shape"),
    [
        (f"{SHUFFLE}; {NORM}", ("2a", 4, 8, 8)),
        (f"{SHUFFLE}; {NORM}", ("2a", 4, "8b", "8c")),
        (f"{SHUFFLE}; {POOL}", ("2a", 4, 8, 8)),
        (f"{SHUFFLE}; x.unfold(1, 2, 2)", ("2a", 4, 8)),
        (f"{PADDED}; x = x.tensor_split(2, 1)[0]; {NORM}", ("2a", 4, 8)),
        (f"{PADDED}; x = x.unflatten(1, (2, 2)); {POOL}", ("2a", 4, 8)),
        (f"{RESIZED}; x = x.tensor_split(2, 1)[0]; {NORM}", ("2a", 4, 8)),
        (f"{RESIZED}; x = x.unflatten(1, (2, 2)); {POOL}", ("2a", 4, "8b")),
    ],
)
def test_a_static_size_reaches_the_operator_that_needs_it(code, shape):
    case = traced(code, shape, probed=False)
    with served_by("opset13_lost_sizes"):
        assert_right(case, oracle.export(case))


@pytest.mark.parametrize(
    ("code", "shape"),
    [
        (f"{SHUFFLE}; {POOL}", ("2a", 4, "8b", 8)),
        (f"{SHUFFLE}; x = x.transpose(0, 1); {NORM}", ("2a", 4, 8)),
        (f"{SHUFFLE}; x[:, :, :8].unfold(2, 2, 2)", (2, 4, "8a")),
        ("x = x[x > 0].unflatten(0, (1, -1)); x.unfold(1, 2, 2)", ("4a", 8)),
    ],
)
def test_a_size_that_varies_is_refused_and_not_frozen(code, shape):
    with pytest.raises(torch.onnx.errors.SymbolicValueError), served_by("opset13_rules"):
        oracle.export(traced(code, shape, probed=False))


def test_a_batch_norm_without_statistics_takes_any_batch():
    case = traced(
        f"{SHUFFLE}; {F}.batch_norm(x, None, None, training=True)", ("2a", 4, 8), probed=False
    )
    with served_by("opset13_batch_statistics"):
        assert_right(case, oracle.export(case))


@pytest.mark.parametrize("code", ["x.squeeze(1)[:, 1:]", "x[:, :1].squeeze(1)", "x.squeeze(0)"])
def test_squeeze_after_a_lost_size(code):
    case = traced(f"{SHUFFLE}; {code}", ("2a", 4, 3), probed=False)
    with served_by("opset13_squeeze"):
        assert_right(case, oracle.export(case))


def test_squeeze_does_not_freeze_a_batch_that_few_trial_runs_get_past():
    code = f"x = x.tensor_split(1)[0]; {PADDED}; x.squeeze(0).unbind()[0]"
    case = traced(code, ("1a", 4, 4), probed=False)
    with served_by("opset13_squeeze"):
        assert_right(case, oracle.export(case))


def shuffle(x):
    return x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2)


def test_trial_runs_leave_the_weights_and_the_random_state_alone():
    def build():
        torch.manual_seed(0)
        conv, norm = torch.nn.Conv1d(4, 4, 3), torch.nn.BatchNorm1d(4)
        layers = conv, norm, Computed(lambda _, x: shuffle(x)), torch.nn.InstanceNorm1d(4)
        return torch.nn.Sequential(*layers).eval(), (torch.randn(2, 4, 8),)

    oracle.export_module(*(stock := build()), **BATCH)
    draws = torch.get_rng_state()
    with served_by("opset13_lost_sizes"):
        model = oracle.export_module(*(ours := build()), **BATCH)
    assert torch.equal(torch.get_rng_state(), draws)
    torch.testing.assert_close(ours[0].state_dict(), stock[0].state_dict(), rtol=0, atol=0)
    assert_right_at_any_batch(ours[0], (4, 8), model)


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x

    @staticmethod
    def symbolic(g, x):
        return g.op("Add", x, x)


def added_up(x):
    for _ in range(x.size(1)):
        x = x + 1
    return x


@pytest.mark.parametrize("step", [Doubles.apply, jit.script(added_up)], ids=["custom", "loop"])
def test_sizes_are_found_past_a_node_that_a_trial_cannot_run(step):
    module = Computed(lambda _, x: torch.nn.functional.instance_norm(shuffle(step(x))))
    with served_by("opset13_lost_sizes"):
        model = oracle.export_module(module, (torch.randn(2, 4, 8),), **BATCH)
    assert_right_at_any_batch(module, (4, 8), model)


def test_an_operator_is_not_left_to_aten_for_want_of_a_static_size():
    case = traced(f"{SHUFFLE}; {POOL}", ("2a", 4, 8, 8), probed=False)
    fallback = torch.onnx.OperatorExportTypes.ONNX_ATEN_FALLBACK
    with served_by("opset13_lost_sizes"):
        assert_right(case, oracle.export(case, operator_export_type=fallback))


@pytest.mark.parametrize("seed", [1291, 4616])
def test_a_group_norm_of_rejoined_pieces(seed):
    """torch's shape inference would divide by zero, so the export runs in a child."""
    case = graphs.draw_case(seed)
    feeds = list(graphs.runs(case))[:3]
    assert graphs.in_a_child(lambda: graphs.our_outcome(case, feeds)) == "right"


@pytest.mark.sweep
def test_random_graphs_fare_no_worse_than_with_stock():
    graphs.warm_up()
    found = {seed: graphs.outcomes(graphs.draw_case(seed)) for seed in range(25)}
    assert [seed for seed, pair in found.items() if graphs.is_regression(*pair)] == []
    assert list(found.values()).count(("right", "right")) > 5
